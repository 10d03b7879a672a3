"""Runs the Ray adapters on a real local Ray instance. `make test` collects none of this."""
