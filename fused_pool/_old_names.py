"""The paths that stored pickles and fx graphs name, and what each leads to now."""

import importlib
import sys
from collections import OrderedDict
from types import ModuleType
from typing import Any

import torch

# Each released module that is gone or has lost something, and where those things are.
MOVED = {
    "_modules": {
        "_tables.plain": "EmbeddingBag",
        "_tables.convert": "convert",
        "_tables.driver": "_forward",
    },
    "_hashed": {"_tables.hashed": "HashedEmbeddingBag", "_old_names": "_Calls"},
    "_gated": {"_core.changes": "Gate", "_old_names": "Seal"},  # in a subclass's own state
    "_id_map": {"_old_names": "IdMap"},
    "_quantized": {"_tables.quantized": "QuantizedEmbeddingBag", "_tables.quantize": "quantize"},
    "_collection": {"_tables.collection": "EmbeddingBagCollection _forward"},
    "_owners": {"_grad.eviction": "track_evictions"},
    "_faults": {"_backends.faults": "deferred_checks"},
    "distributed._average": {"_ddp.average": "average_gradients"},
    "distributed._sharded": {"distributed._model": "shard"},
    "distributed._layout": {"_core.layout": "Place"},
}


class _Calls(OrderedDict[Any, Any]):
    """Unpickles an old table's record of recent calls, which the table then drops."""


def Seal(*_: Any) -> None:
    """Unpickles an old table's marks on its rows as None, since they are no longer used."""


def IdMap(capacity: int, threshold: int, state: Any) -> Any:
    """Unpickles an old table's id map as the entries that become its buffers."""
    return state


def install(*packages: ModuleType) -> None:
    """Make old paths load, also under ``weights_only``, which allows a class by its own path."""
    paths = {f"{x.__name__}.{name}": getattr(x, name) for x in packages for name in x.__all__}
    public = [value for value in paths.values() if isinstance(value, type)]
    for old, sources in MOVED.items():
        parent, _, child = (path := f"fused_pool.{old}").rpartition(".")
        module = sys.modules.setdefault(path, ModuleType(path))
        setattr(sys.modules[parent], child, module)
        for source, names in sources.items():
            for name in names.split():
                value = getattr(importlib.import_module(f"fused_pool.{source}"), name)
                setattr(module, name, paths.setdefault(f"{path}.{name}", value))
    torch.serialization.add_safe_globals([(x, path) for path, x in paths.items() if x in public])
