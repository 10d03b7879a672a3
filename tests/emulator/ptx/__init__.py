"""Translates the PTX of one kernel to C, against the runtime in `native/`."""

from tests.emulator.ptx.syntax import Signature, read_signature
from tests.emulator.ptx.translate import translate

__all__ = ["Signature", "read_signature", "translate"]
