"""What a kind of table supplies. A new kind subclasses `Table` or `Trainable`, and nothing else."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .. import _torch
from .._backends import check_name
from .._core.arrays import Array
from .._core.bags import Lookup, Matrix, Options
from .._core.batch import Batch
from .._core.changes import Gate
from .._core.forms import Call, Ids, check_table, read_options, unpooled_options
from .._core.layout import WHOLE, Moves, Place
from .._core.pages import use_huge_pages
from .._grad.attach import widen_gradient
from .._weight import record, shard_tensor
from .._weight.writable import guard_if_read_only
from . import wrappers
from .driver import _forward

torch.fx.wrap("_forward")


class Table(nn.Module):
    """An embedding table, as the driver sees it.

    A call is read, checked, committed and pooled. Each stage is finished for all of a collection's
    tables before the next begins, and only the commit changes rows or ids, so bad input leaves
    them as they were.
    """

    weight: Tensor
    embedding_dim: int
    mode: str
    include_last_offset: bool
    padding_idx: int | None
    _is_pooled = True  # else it has no mode and no offsets
    _is_shard = False  # it is one rank's part of a table, and only its `Sharded` may call it
    _table_gate: Gate | None = None  # if other threads must not see a change half made
    _is_subscribed = False  # it is written while it serves, so every call must pass its gate
    _table_backend: str | None = None  # not `backend`, which a user's table may have for its own
    _table_kind: Any = None  # the class that a user's subclass derives from

    def __init_subclass__(cls, is_base: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not is_base and cls._table_kind is None:
            cls._table_kind = cls

    def _use_backend(self, name: str | None) -> None:
        check_name(name)
        self._table_backend = name

    def _backend_repr(self) -> str:
        return f", backend={self._table_backend!r}" if self._table_backend else ""

    def forward(
        self,
        input: Ids,
        offsets: Array | None = None,
        per_sample_weights: Array | None = None,
        *,
        lengths: Array | None = None,
    ) -> Tensor:
        """Pool each bag. An error leaves the table unchanged.

        ``input`` is ``[N]`` with ``offsets`` or ``lengths``, ``[B, L]`` with or without
        ``lengths``, ``[..., L]``, a jagged tensor, a CSR matrix, a list column or a list of lists.
        The result is ``[B, D]``, or ``[..., D]``.
        """
        return _forward(self, self.weight, input, offsets, lengths, per_sample_weights)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {
            name: x for name, x in state.items() if name not in ("_table_gate", "_is_subscribed")
        }

    def _has_raw_ids(self) -> bool:
        """Whether any int64 is an id, which the commit turns into a row number."""
        return False

    def _calls_change_it(self) -> bool:
        """Whether the commit may change the table, so that all else must be checked before it."""
        return True

    def _why_untraced(self, weight: Tensor) -> str | None:
        """One of the driver's reasons, if a call must run outside torch.compile's graph."""
        return None

    def _call_options(self, sparse: bool, by_frequency: bool = False) -> Options:
        return read_options(self.mode, sparse, by_frequency, self._table_backend)

    def _pooling_settings(self) -> dict[str, Any]:
        """The arguments that only a table of bags is made with."""
        return {"mode": self.mode, "include_last_offset": self.include_last_offset}

    def _shortcut_options(self) -> Options | None:
        """The options, if a call only pools the rows that it names and so may skip the stages."""
        return None

    def _call_directly(self, weight: Tensor, ids: Tensor, rest: Any) -> Tensor | None:
        """For a table with a gate and no such options: a call without the stages, or None.

        ``rest`` is the other fields of `Call`. The lengths, if any, are of flat ids.
        """
        return None

    def _stored_weight(self) -> Tensor:
        """The tensor that holds the rows, which for a quantised table is not ``weight``."""
        return self.weight

    def _pooled_rows(self, weight: Tensor) -> Matrix:
        """The matrix that a call pools from. ``weight`` is given, since it may be computed."""
        return weight

    def _result_width(self) -> int:
        """The width of the result, which follows a weight that has been replaced."""
        weight = _torch.parameters(self).get("weight")
        return self.embedding_dim if weight is None else weight.shape[1]

    def _result_dtype(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def _read_call(self, call: Call, rows: Matrix) -> Lookup:
        """Check the settings, and all of the call that needs no look at its ids."""
        raise NotImplementedError

    def _check_batch(self, batch: Batch) -> None:
        """Raise if `_commit_batch` would, given these raw ids. The driver checks row numbers."""

    def _commit_batch(self, batch: Batch) -> list[Lookup]:
        """Make all of the batch's changes or none, and return its lookups by row number."""
        return batch.lookups

    def _confirm_rows(self) -> None:
        """Follow ids that were written from outside, and raise if the rows are not theirs."""

    def _end_call(self) -> None:
        """A call through the gate has succeeded, and will not be repeated."""

    def _prepare_table(self) -> None:
        """Set up rows that are new, or have changed their dtype or device."""

    def _check_state(self, state: dict[str, Any]) -> None:
        """Raise `ValueError` if loading would refuse these entries, whose keys have no prefix."""


class Unpooled(Table, is_base=True):
    """Makes any kind of table give each id its own row. It comes first among the bases."""

    _is_pooled = False

    def forward(self, input: Ids) -> Tensor:  # type: ignore[override]
        """Each id's row, as ``[*input.shape, D]``. An error leaves the table unchanged."""
        return _forward(self, self.weight, input, None, None, None)

    def _call_options(self, sparse: bool, by_frequency: bool = False) -> Options:
        return unpooled_options(sparse, by_frequency, self._table_backend)

    def _pooling_settings(self) -> dict[str, Any]:
        return {}


class SortedIds(NamedTuple):
    """The raw ids that have a row, and those rows. Both are filled up to the number of rows."""

    ids: Tensor
    rows: Tensor
    size: int


class Trainable(Table, is_base=True):
    """A table whose rows are a float parameter, and which can be quantised and sharded.

    If its ids are row numbers, it has ``num_embeddings``, which on a shard counts all ranks' rows.
    """

    sparse: bool
    num_embeddings: int
    _place = WHOLE  # of a shard
    _shard_group: Any = None
    _shard_name = ""  # the same on all ranks, and different for every table
    _intact_at: int | None = None  # any number, once its rows are mixed with other ranks'

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Parameter) and self._has_raw_ids():
            wrappers.on_new_parameter(self, value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_shard_group", None)  # which its `Sharded` has
        return state

    def _confirm_rows(self) -> None:
        if self._intact_at is not None:
            raise ValueError(
                "DistributedDataParallel or FSDP would mix the rows of different ids, and has "
                "copied another rank's over this table's. Load the table again on every rank, and "
                "keep it out of the wrapper unless all the ranks hold the same ids"
            )

    def _pooled_rows(self, weight: Tensor) -> Matrix:
        if self.sparse and torch.is_grad_enabled() and not is_compiling():
            widen_gradient(weight)  # deepcopy, pickle and load_state_dict(assign=True) all undo it
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with record.swappable(_torch.parameters(self).get("weight")):
            super()._apply(fn, recurse)
        self._prepare_table()
        return self

    def _prepare_table(self) -> None:
        if (weight := _torch.parameters(self).get("weight")) is not None:
            use_huge_pages(shard_tensor.local(weight))
            guard_if_read_only(weight)
            if self.sparse:
                widen_gradient(weight)
            self._type_shard()

    def _type_shard(self) -> None:
        """Have a shard's weight say what it is, also if it has been replaced."""
        if self._is_shard and (weight := _torch.parameters(self).get("weight")) is not None:
            rows = len(weight) * self._place.world if self._has_raw_ids() else self.num_embeddings
            shard_tensor.adopt(weight, self._place, rows, self._shard_group)

    def _padding_row(self) -> int | None:
        """The row of the weight that gets no gradient, which a raw id or another rank's is not."""
        return None if self._has_raw_ids() else self.padding_idx

    def _shard_settings(self) -> list[Any]:
        """What the ranks must agree on, beside the weight. Raises if it cannot be sharded."""
        return [*self._pooling_settings().values(), self.padding_idx, self.sparse]

    def _shard_seed(self) -> int:
        """A seed for the rows that shards draw. Every rank is given the first rank's."""
        return int(torch.randint(2**62, (), device="cpu")) if self.weight.is_meta else 0

    def _make_shard(self, place: Place, seed: int, device: torch.device) -> "Trainable":
        raise NotImplementedError

    # Only a table of raw ids needs the rest.

    def _repeats_counted(self) -> int:
        """How many repeats of an id in one batch can matter to the commit."""
        return 1

    def _sorted_ids(self, device: torch.device | str) -> SortedIds:
        raise NotImplementedError

    def _resharded_state(
        self, read: Callable[[str, int], Tensor], old_world: int, place: Place
    ) -> tuple[Moves, dict[str, Tensor]]:
        """How rows move here, and the checked state dict. ``read`` gives an old rank's entry."""
        raise NotImplementedError


def has_own_forward(table: Table) -> bool:
    """Whether a subclass has replaced the forward of its kind of table."""
    return type(table).forward is not table._table_kind.forward


def check_member(name: str, table: Any, kind: type[Table]) -> None:
    """Raise unless the driver can run the table in place of its ``forward``."""
    if not isinstance(table, kind) or has_own_forward(table):
        raise TypeError(
            f"table {name!r} is a {type(table).__module__}.{type(table).__name__}; expected "
            f"{'a trainable table' if kind is Trainable else 'a table'} such as "
            "fused_pool.EmbeddingBag, with its own forward (fused_pool.convert converts torch's)"
        )
    if isinstance(table, Trainable):
        check_table(table.weight)
