"""Each builder writes a model to the path that it is given, and returns two feeds for it."""
