"""Plans, made once for many shapes, and their bindings to one shape."""
