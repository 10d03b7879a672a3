"""Symbolic sizes and indices, and the guards that say which shapes a plan serves."""
