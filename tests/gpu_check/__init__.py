"""The first thing to run on a real GPU: `python -m tests.gpu_check`. See docs/testing.md."""
