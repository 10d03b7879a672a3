"""Builds the Docker image and runs it. `make test` collects none of this."""
