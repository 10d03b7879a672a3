"""Decides which tensors reach memory, and gathers the rest into the kernels that read them."""
