"""Builds the launches of hand-written kernels and library calls, and recognises where they apply."""
