"""The GPU check and the GPU benchmark within one time limit: `make gpu-report`. See docs/testing.md."""
