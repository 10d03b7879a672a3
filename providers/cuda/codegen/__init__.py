"""Writes CUDA C++ for fused kernels. No text from a model ever enters it."""
