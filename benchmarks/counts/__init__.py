"""What the CUDA provider launches and compiles for real models, as the emulator counts it. It needs no GPU."""
