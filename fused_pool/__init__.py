"""Embedding lookup and pooling as one PyTorch operator."""

from . import distributed, optim
from ._backends import available_backends
from ._collection import EmbeddingBagCollection
from ._extension import empty_cache
from ._faults import deferred_checks
from ._functional import embedding_bag, embedding_seq_pool
from ._hashed import HashedEmbeddingBag
from ._modules import EmbeddingBag, convert
from ._quantized import QuantizedEmbeddingBag, quantize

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
