"""Checks the server with NVIDIA's own client."""
