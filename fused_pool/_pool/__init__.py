"""Computes and differentiates one checked lookup. `route` chooses which module does that."""
