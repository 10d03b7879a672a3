"""The CPU provider: numpy operators, a file for each family."""
