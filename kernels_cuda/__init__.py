"""CUDA C++ text: the headers that generated kernels include, and the kernels written by hand."""
