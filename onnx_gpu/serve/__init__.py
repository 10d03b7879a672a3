"""The inference server. Its routes, flags and `config.pbtxt` are public; these modules are not."""
