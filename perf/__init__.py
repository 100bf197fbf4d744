"""Benchmarks. Run ``python -m perf --help`` from the repository's root."""
