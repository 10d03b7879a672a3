"""What the emulator raises. The product catches RuntimeError and its own errors and degrades, so these are neither."""


class EmulatorFault(Exception):
    """The code under test did something that is wrong on a GPU, or that the emulator cannot follow."""


class UnsupportedPtx(EmulatorFault):
    """A kernel uses PTX that the translator does not know. Nothing is ever guessed."""
