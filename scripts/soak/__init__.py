"""The real binary under kills, races and failing storage. Run it with `python -m scripts.soak`."""
