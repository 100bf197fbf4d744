"""Optimizers and clipping for models with row-sparse gradients.

One optimizer takes all of a model's parameters. A sparse gradient changes only the rows that it
lists, and their state, so a step's cost does not depend on the size of the table.
"""

from .._grad import norm as _sparse_norm
from .._grad.eviction import track_evictions
from ._clip import clip_grad_norm_, clip_grad_value_
from ._optimizers import FTRL, SGD, Adagrad, Adam, AdamW, RMSprop, RowwiseAdagrad

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "RMSprop",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "clip_grad_value_",
    "track_evictions",
]

_sparse_norm.register()
