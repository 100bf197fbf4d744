"""A table's weight: who owns its rows, which have changed, and whether it can be written."""
