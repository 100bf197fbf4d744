"""A table's weight: what is known of it, the types that intercept its uses, and its changes."""
