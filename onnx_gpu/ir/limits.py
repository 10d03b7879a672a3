"""The limits on a model, each far above what real ones need. docs/untrusted-models.md states them."""

MAX_SUBGRAPH_NESTING = 24  # protobuf itself stops at about 32
MAX_FUNCTION_NESTING = 64
MAX_NODES = 500_000  # once functions are expanded
MAX_EXPANDED_BYTES = 1 << 30  # of function bodies and their attributes, counted for each call
MAX_NODE_INPUTS = 10_000  # onnx-ir copies them all to change one
MAX_RANK = 64  # numpy's
MAX_ELEMENTS = 1 << 48  # of any tensor, stored or not, which keeps all arithmetic on positions within 64 bits
MAX_HOST_ELEMENTS = 1 << 20  # of a tensor in the CUDA provider's shape arithmetic, which takes them one by one
MAX_FOURIER_LENGTH = 1 << 25  # on CUDA, where the host makes tables of that length
MAX_SPARSE_BYTES = 1 << 30  # of all sparse tensors together, once they are dense

# A folded constant may have this many more elements than its inputs. Beyond that, it is cheaper to compute than keep.
MAX_FOLDED_GROWTH = 1 << 22
MAX_TOTAL_FOLDED_GROWTH = 1 << 26  # beyond twice the model's own elements
