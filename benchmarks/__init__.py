"""Measurements on real hardware, and what the GPU check shares with them. See docs/performance.md."""
