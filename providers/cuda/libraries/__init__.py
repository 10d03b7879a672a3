"""ctypes bindings to cuBLASLt and cuDNN. They know problems and addresses, and no operator."""
