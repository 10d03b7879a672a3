"""What the command line, the server and `build` share."""
