"""Convolutions: by cuDNN or cuBLASLt, as a depthwise formula, or as an implicit GEMM."""
