"""Errors for bad input, which are caught both by our documented types and by those of torch."""

import builtins


class IndexError(builtins.IndexError, RuntimeError):
    """An id outside its table."""


class ValueError(builtins.ValueError, RuntimeError):
    """A wrong shape, offset, length, device or size."""


class TypeError(builtins.TypeError, RuntimeError):
    """A wrong type or dtype."""


class UnsupportedError(builtins.ValueError, NotImplementedError):
    """Options that do not go together."""


class PaddingError(builtins.ValueError, AssertionError, RuntimeError):
    """A ``padding_idx`` outside its table."""
