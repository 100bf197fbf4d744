"""Embedding lookup and pooling as one PyTorch operator."""

import sys as _sys

from . import _old_names, distributed, optim, sync
from ._backends import available_backends
from ._backends.faults import deferred_checks
from ._extension import empty_cache
from ._functional import embedding, embedding_bag, embedding_seq_pool
from ._fuse.fusion import fuse
from ._tables.collection import EmbeddingBagCollection
from ._tables.convert import convert
from ._tables.hashed import HashedEmbedding, HashedEmbeddingBag
from ._tables.plain import Embedding, EmbeddingBag
from ._tables.quantize import quantize
from ._tables.quantized import QuantizedEmbedding, QuantizedEmbeddingBag

__version__ = "0.1.0"

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "HashedEmbedding",
    "HashedEmbeddingBag",
    "QuantizedEmbedding",
    "QuantizedEmbeddingBag",
    "available_backends",
    "convert",
    "deferred_checks",
    "distributed",
    "embedding",
    "embedding_bag",
    "embedding_seq_pool",
    "empty_cache",
    "fuse",
    "optim",
    "quantize",
    "sync",
]

_old_names.install(_sys.modules[__name__], optim, distributed, sync)
