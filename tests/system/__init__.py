"""Programs that check the whole product in a setting of its own. Each has a target in the Makefile."""
