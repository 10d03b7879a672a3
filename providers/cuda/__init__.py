"""The CUDA provider. `docs/architecture.md` follows a model through it."""
