"""From a loaded graph to the parts that providers run: resolving, the passes and the partitioner."""
