"""The table modules: their `protocol`, the `driver` that runs its stages, and each kind."""
