"""Measures `onnx-gpu serve` on loopback."""
