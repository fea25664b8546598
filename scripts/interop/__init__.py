"""Checks of the built binary against other tools and real servers. Run them with `pytest`."""
