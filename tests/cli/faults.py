"""Faults for the commands to find."""

from onnx_gpu.providers.cuda.kernels import epilogues


def drop_fused_activations(monkeypatch):
    """A library call takes the activation after it for its epilogue, and then leaves it out."""
    parse = epilogues._outer_activation
    monkeypatch.setattr(epilogues, "_outer_activation", lambda value: (None, parse(value)[1]))
