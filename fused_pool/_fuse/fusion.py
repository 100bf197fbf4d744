"""`fuse`, and the handle that it returns."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._ddp.ignored import keep_out
from .._grad.eviction import wrapped
from .hooks import Stepper
from .table import candidates


class Fusion:
    """What `fuse` has done to a model. It lasts as long as the optimizers, even if not kept."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._model = model
        self._steppers = [(weakref.ref(x), weakref.ref(Stepper(model, x))) for x in optimizers]

    def _live(self) -> list[tuple[Optimizer, Stepper]]:
        pairs = ((optimizer(), stepper()) for optimizer, stepper in self._steppers)
        return [(optimizer, stepper) for optimizer, stepper in pairs if optimizer and stepper]

    def remove(self) -> None:
        """Make the model and its optimizers plain torch's again, with all their rows current."""
        for _, stepper in self._live():
            stepper.remove()
        self._steppers = []

    def __reduce__(self) -> Any:
        """Copy and pickle as None: a model may hold its fusion, but its copies are not fused."""
        return type(None), ()

    def __repr__(self) -> str:
        """A line for each table: how it is stepped, and what keeps it from a faster way."""
        lines, seen = [], set()
        for optimizer, stepper in self._live():
            stepper.review(optimizer)
            for table, number in stepper.places:
                seen.add(id(table.weight))
                title = f"{_title(table.name, table.weight)}, {type(optimizer).__name__}"
                lines.append(f"{title}: {table.way(optimizer, optimizer.param_groups[number])}")
        for name, weight, users in candidates(self._model):
            if users and id(weight) not in seen:
                lines.append(f"{_title(name, weight)}: in no optimizer that is fused")
        return "\n".join(lines) or "The model has no tables."


def _title(name: str, weight: Tensor) -> str:
    shape = () if nn.parameter.is_lazy(weight) else weight.shape
    return f"{name} [{' × '.join(f'{x:,}' for x in shape)}]"


def fuse(model: nn.Module, optimizer: Optimizer | Iterable[Optimizer]) -> Fusion:
    """Train a model's large tables faster, with the same results within rounding.

    Modules and optimizers stay the objects that they are. Each large table's weight sees how it is
    used: backward keeps the gradient of a lookup or an L2 term as ids and a few numbers, and the
    optimizer's ``step()`` applies it to those rows. The others take their steps when they are next
    read, so the cost hardly depends on the table's size. Anything else runs as it does in torch.
    When that costs a large table its gain, one warning says where and why.

    On several ranks, call it before DistributedDataParallel wraps the model. The ranks then
    exchange only the rows that they have touched.

    Args:
        model: any module. Its tables are the weights of `torch.nn.Embedding` and
            `torch.nn.EmbeddingBag`, and any other tall Parameter that is looked up by row.
        optimizer: the one that trains it, or a list of several.

    Returns:
        An object that prints how each table is stepped, and whose ``remove()`` undoes everything.

    Raises:
        TypeError: ``model`` is no module, or ``optimizer`` no optimizer.
        ValueError: the optimizers have none of the model's parameters.

    >>> model = torch.nn.Embedding(100_000, 16)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> print(fuse(model, optimizer))
    weight [100,000 × 16], Adam: deferred; a step costs only the rows that are looked up
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    given = optimizer if isinstance(optimizer, Iterable) else [optimizer]
    optimizers = list(dict.fromkeys(wrapped(x)[-1] for x in given))
    own = set(map(id, model.parameters()))
    if not any(id(p) in own for x in optimizers for g in x.param_groups for p in g["params"]):
        raise ValueError(
            "the optimizer has none of the model's parameters; give fuse the model that it trains"
        )
    fusion = Fusion(model, optimizers)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        keep_out(model)
    return fusion
