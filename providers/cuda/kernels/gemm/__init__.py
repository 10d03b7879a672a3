"""Matrix products (GEMM): by cuBLASLt, by a GEMV kernel for a few rows, or by our own SIMT kernel."""
