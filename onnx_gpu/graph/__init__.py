"""The graph between loading and compiling: types, passes and the partitioner."""
