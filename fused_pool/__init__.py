"""Embedding lookup and pooling as one PyTorch operator."""

import sys as _sys

from . import _old_names, distributed, optim
from ._backends import available_backends
from ._backends.faults import deferred_checks
from ._extension import empty_cache
from ._functional import embedding_bag, embedding_seq_pool
from ._tables.collection import EmbeddingBagCollection
from ._tables.hashed import HashedEmbeddingBag
from ._tables.plain import EmbeddingBag
from ._tables.quantized import QuantizedEmbeddingBag
from ._tables.replace import convert, quantize

__version__ = "0.1.0"

__all__ = [
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "HashedEmbeddingBag",
    "QuantizedEmbeddingBag",
    "available_backends",
    "convert",
    "deferred_checks",
    "distributed",
    "embedding_bag",
    "embedding_seq_pool",
    "empty_cache",
    "optim",
    "quantize",
]

_old_names.install(_sys.modules[__name__], optim, distributed)
