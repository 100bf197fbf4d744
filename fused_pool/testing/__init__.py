"""A float64 reference and Hypothesis strategies, for testing code that pools embeddings.

Needs SciPy and Hypothesis, which the ``[testing]`` extra installs.
"""

try:
    from ._reference import reference
    from ._strategies import cases
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fused_pool.testing needs {error.name}: run `pip install scipy hypothesis`, "
        "or install the [testing] extra",
        name=error.name,
    ) from error

__all__ = ["cases", "reference"]
