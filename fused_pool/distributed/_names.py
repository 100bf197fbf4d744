"""A model's keys as checkpoints and changes have them: unsharded, and without DDP."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._core.layout import WHOLE, Place
from .._tables.protocol import Table, Trainable
from ._sharded import Sharded

TABLES = Table, nn.EmbeddingBag, nn.Embedding


class Names:
    """The stored name and the place of each of a model's keys."""

    def __init__(self, model: nn.Module) -> None:
        self._prefixes = {"": ("", WHOLE)}
        modules = dict(model.named_modules(remove_duplicate=False))
        for path in filter(None, modules):
            parent, _, child = path.rpartition(".")
            (prefix, place), holder = self._prefixes[parent], modules[parent]
            is_wrapped = isinstance(holder, Sharded | DistributedDataParallel)
            place = x._place if isinstance(x := modules[path], Trainable) else place
            self._prefixes[path] = prefix if is_wrapped else f"{prefix}{child}.", place
        self.modules = modules
        self.keys = {id(parameter): key for key, parameter in model.named_parameters()}

    def __call__(self, key: str) -> tuple[str, Place]:
        path = key.rpartition(".")[0]
        while path not in self._prefixes:
            path = path.rpartition(".")[0]
        prefix, place = self._prefixes[path]
        return prefix + key[len(path) + bool(path) :], place

    def of(self, optimizer: Optimizer) -> list[list[str]]:
        """The key of each parameter of each group."""
        try:
            return [[self.keys[id(p)] for p in group["params"]] for group in optimizer.param_groups]
        except KeyError:
            raise ValueError("an optimizer has a parameter that is not the model's") from None


def suffix(place: Place) -> str:
    """The suffix of the checkpoint keys of one rank's shard."""
    return "" if place.world == 1 else f"@{place.rank}of{place.world}"
