"""How load time, the first run and memory grow with the number of nodes."""
