"""Runs plans: staging, the slab, graph capture and replay."""
