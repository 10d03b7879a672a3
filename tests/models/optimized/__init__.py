"""Small models of real architectures, and what onnxruntime's optimisers make of them."""
