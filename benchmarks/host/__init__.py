"""Host time of the CUDA provider, with the device's work stubbed out. It needs no GPU."""
