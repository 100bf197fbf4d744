"""Many tables and features in one call."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._core.bags import Matrix
from .._core.ranks import is_dtensor
from .driver import Feature, pool_features, through_gates, untraced, why_untraced
from .hooks import current_weight, has_own_steps
from .inputs import read_feature, read_features
from .protocol import Table, check_member, has_own_forward

torch.fx.wrap("_forward")

_DICT_METHODS = ("items", "keys", "values")


def _table_or_method(name: str) -> Any:
    method = getattr(nn.ModuleDict, name)
    return property(lambda self: _torch.submodules(self).get(name, method.__get__(self)))


class _Tables(nn.ModuleDict):
    """Tables of which one hides the method of its name: "items" is a natural name for a table."""

    items, keys, values = map(_table_or_method, _DICT_METHODS)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return nn.ModuleDict, (), self.__getstate__()


_Tables.__name__ = "ModuleDict"  # for repr


class EmbeddingBagCollection(nn.Module):
    """Pools many features, each from one of several tables, into one ``[B, ΣD]`` tensor.

    Args:
        tables: our table modules by name: plain, hashed or quantised. Each has its own width, mode
            and padding; they must share a device and a dtype. The collection reads their weights
            and settings and does not call them. Pruning and parametrizations apply; other hooks
            do not run, which it warns of.
        features: the name of each feature's table, in the order of the result. By default each
            table has one feature of its own name.

    Attributes:
        embedding_bags: the tables, so that the state dict has TorchRec's keys.
        columns: each feature's `slice` of the result's second axis.

    Raises:
        TypeError: a table is not one of our modules.
        ValueError: there is no feature, a name is unknown or unusable, or the tables differ in
            device or dtype.

    >>> tables = {"items": fp.EmbeddingBag(100, 8), "tags": fp.EmbeddingBag(20, 4)}
    >>> ids = torch.tensor([[1, 2], [3, 4]])
    >>> EmbeddingBagCollection(tables)({"items": ids, "tags": ids}).shape
    torch.Size([2, 12])
    """

    def __init__(
        self, tables: Mapping[str, Any], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        is_named = isinstance(tables, Mapping | nn.ModuleDict)
        if not (is_named and isinstance(features, Mapping | None)):
            raise TypeError("tables must map names to modules, and features names to table names")
        self.embedding_bags = nn.ModuleDict()
        for name, table in tables.items():
            _check_name(name, self.embedding_bags)
            _check_table(name, table)
            self._tables()[name] = table
        self._reveal_tables()
        self._features = {name: name for name in tables} if features is None else dict(features)
        if not self._features:
            raise ValueError("a collection needs at least one table and one feature")
        for feature, name in self._features.items():
            if name not in tables:
                raise ValueError(f"feature {feature!r} names the unknown table {name!r}")
        self._read_tables(is_call=False)

    @property
    def columns(self) -> dict[str, slice]:
        """Each feature's slice of the result, which follows a table that has been replaced."""
        tables, columns, end = self._tables(), {}, 0
        for feature, name in self._features.items():
            start, end = end, end + tables[name]._result_width()
            columns[feature] = slice(start, end)
        return columns

    def __setstate__(self, state: dict[str, Any]) -> None:
        stale = "columns", "_known_columns", "_known_widths"  # which stored collections have
        super().__setstate__({name: x for name, x in state.items() if name not in stale})
        self._reveal_tables()

    def _reveal_tables(self) -> None:
        for name in _DICT_METHODS:
            if name in self._tables():
                vars(self.embedding_bags).pop(name, None)  # where stored collections have it
                self.embedding_bags.__class__ = _Tables

    def forward(self, inputs: Any) -> Tensor:
        """Pool a batch of B samples into ``[B, ΣD]``.

        ``inputs`` is TorchRec's ``KeyedJaggedTensor``, or a mapping, an Arrow table or a data
        frame that gives each feature one of these. Other keys are ignored.

        - ``[B]`` ids, one a sample; or ``[B, L]``, jagged, a list column or a list of lists
        - the tuple ``(ids, offsets)`` with B+1 offsets, or ``(ids, offsets, weights)``
        - a dict of ``ids`` and any of ``offsets``, ``lengths`` and ``weights``

        Errors are those of `embedding_seq_pool`, and name the feature.
        """
        if torch.compiler.is_compiling():
            for table in self._tables().values():
                if why := why_untraced(table, table._stored_weight()):
                    return _untraced_forwards[why](self, inputs)
        return _forward(self, inputs)

    def extra_repr(self) -> str:
        return f"features={self._features}"

    def _tables(self) -> dict[str, Table]:
        return _torch.submodules(self.embedding_bags)

    def _read_tables(self, is_call: bool = True) -> tuple[dict[str, Matrix], torch.dtype]:
        """Each table's matrix, and the dtype of the result."""
        rows, first = {}, None
        for name, table in self._tables().items():
            weight = weight_for_call(name, table) if is_call else table._stored_weight()
            if not table._is_pooled:  # it has been put in since
                _check_table(name, table)
            if type(weight) is not nn.Parameter and is_call and is_dtensor(weight):
                raise ValueError(
                    f"fully_shard has taken the table {name!r} by itself, but a collection reads "
                    "its tables without calling them; give fully_shard the whole collection"
                )
            rows[name] = table._pooled_rows(weight)
            kind = table._result_dtype(weight), weight.device
            first = first or kind
            if kind != first:
                raise ValueError(
                    f"table {name!r} is {kind[0]} on {kind[1]}, but {next(iter(rows))!r} is "
                    f"{first[0]} on {first[1]}; they must share a dtype and a device"
                )
        assert first is not None
        return rows, first[0]

    def _read_inputs(self, inputs: Any, rows: Mapping[str, Matrix]) -> list[Feature]:
        tables, given = self._tables(), read_features(inputs, self._features)
        device = next(iter(rows.values())).device
        return [
            Feature(x, name, tables[name], rows[name], read_feature(x, given.get(x), device))
            for x, name in self._features.items()
        ]


def weight_for_call(name: str, table: Table) -> Tensor:
    """The weight of a table that is not called. Warns if a call would have done more."""
    if type(table) is getattr(table, "_table_kind", None) and _torch.is_bare(table):
        return table._stored_weight()
    if not isinstance(table, Table):
        check_member(name, table, Table)
    if not torch.compiler.is_compiling() and (has_own_steps(table) or has_own_forward(table)):
        warnings.warn(
            f"table {name!r} has hooks or a forward of its own, which do not run, since a "
            "collection or a shard reads its tables without calling them",
            stacklevel=2,
        )
    return current_weight(table)


def _check_table(name: str, table: Any) -> None:
    check_member(name, table, Table)
    if not table._is_pooled:
        raise TypeError(
            f"table {name!r} is a {type(table).__name__}, which does not pool; a collection takes "
            "tables of bags, and for those also one id a sample"
        )


def _check_name(name: Any, holder: nn.ModuleDict) -> None:
    is_usable = isinstance(name, str) and name and "." not in name
    if not is_usable or (hasattr(holder, name) and name not in _DICT_METHODS):
        raise ValueError(
            f"{name!r} cannot name a table; use a string that has no '.' and is not an attribute "
            "of nn.Module"
        )


def _forward(collection: EmbeddingBagCollection, inputs: Any) -> Tensor:
    """The call. Stored fx graphs have this signature."""
    if torch.compiler.is_compiling():
        return _stages(collection, inputs)
    return through_gates([*collection._tables().values()], partial(_stages, collection, inputs))


def _stages(collection: EmbeddingBagCollection, inputs: Any) -> Tensor:
    rows, dtype = collection._read_tables()
    return pool_features(collection._read_inputs(inputs, rows), dtype)


_untraced_forwards = untraced(_forward)
