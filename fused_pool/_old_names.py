"""The private paths that stored pickles and fx graphs name, and what each leads to now."""

import importlib
import sys
from types import ModuleType

import torch

# Each released module, and where the things that it defined are. Entries are never removed.
MOVED = {
    "_modules": {
        "_tables.plain": "EmbeddingBag",
        "_tables.convert": "convert",
        "_tables.driver": "_forward",
    },
    "_hashed": {"_tables.hashed": "HashedEmbeddingBag", "_tables.recompute": "_Calls"},
    "_gated": {"_core.changes": "Gate", "_core.seal": "Seal"},  # in a subclass's own state
    "_id_map": {"_core.id_map": "IdMap"},
    "_quantized": {"_tables.quantized": "QuantizedEmbeddingBag", "_tables.quantize": "quantize"},
    "_collection": {"_tables.collection": "EmbeddingBagCollection _forward"},
    "_owners": {"_grad.eviction": "track_evictions"},
    "_faults": {"_backends.faults": "deferred_checks"},
    "optim._optimizers": {"optim": "SGD Adagrad RowwiseAdagrad Adam AdamW FTRL"},
    "distributed._layout": {"_core.layout": "Place"},
    "distributed._sharded": {"distributed._sharded": "Sharded"},
}


def install(*packages: ModuleType) -> None:
    """Make old paths load. New pickles take a thing's public name, or else its old one."""
    values = [(x, getattr(x, name)) for x in packages for name in x.__all__]
    public = {value: x.__name__ for x, value in values if callable(value)}
    for value, name in public.items():
        value.__module__ = name
    for old, sources in MOVED.items():
        parent, _, child = (path := f"fused_pool.{old}").rpartition(".")
        module = sys.modules.setdefault(path, ModuleType(path))
        setattr(sys.modules[parent], child, module)
        for source, names in sources.items():
            for name in names.split():
                value = getattr(importlib.import_module(f"fused_pool.{source}"), name)
                setattr(module, name, value)
                if value not in public:
                    value.__module__ = path
                elif isinstance(value, type):  # a user's safe_globals now has only the public name
                    torch.serialization.add_safe_globals([(value, f"{path}.{name}")])
