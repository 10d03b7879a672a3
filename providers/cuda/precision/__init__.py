"""Mixed precision: chooses which of a part's float32 nodes run in 16 bits, and rewrites the part accordingly."""
