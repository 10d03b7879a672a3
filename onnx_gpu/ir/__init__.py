"""The graph as every layer sees it: types, structure, limits and edits, on top of onnx-ir."""
