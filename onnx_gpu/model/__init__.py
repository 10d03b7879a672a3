"""Reading a model: the file, its external data, and the checks that need no provider."""
