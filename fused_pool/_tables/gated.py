"""The base of the tables whose state has several parts, which are loaded together or not at all."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .. import _torch
from .._core.changes import Gate, holding
from .._core.seal import Seal
from .._core.tally import Tally
from .._weight import record
from .._weight.writable import READ_ONLY, would_crash
from .protocol import Table

IdSummary = tuple[int, int, int]  # how many ids have rows, their checksum, and the evictions so far


class Gated(Table, is_base=True):
    """A table that changes only through its gate, and whose seal says which ids its rows are for.

    A subclass names its entries in the state dict, and loads them with `_replace_state`.
    """

    _described_as: str  # for errors
    _table_gate: Gate

    def __init__(self) -> None:
        super().__init__()
        self._table_gate, self._table_seal, self._table_misses = Gate(), Seal(), Tally()

    def misses(self) -> int:
        """How many raw ids this table has left out as unknown, in ``eval()`` or while frozen.

        Each repeat counts, and padding does not. It is not stored, and loading does not reset it.
        """
        return self._table_misses.total()

    def __bool__(self) -> bool:
        return True  # it has a length, and torch often asks `if module:`

    def _end_call(self) -> None:
        self._table_misses.confirm()

    def _first_seal(self) -> Seal:
        """That of a table which was stored without one."""
        return Seal()

    def __getstate__(self) -> dict[str, Any]:
        seal, state = self._table_seal.state(), super().__getstate__()
        kept = {k: x for k, x in state.items() if k not in ("_table_seal", "_table_misses")}
        return kept | {"_seal_state": seal}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Gated":
        twin = memo[id(self)] = object.__new__(type(self))
        kind: Any = parametrize.type_before_parametrizations(self)  # the new one gives no state

        def copy() -> None:
            with _torch.without_modes():  # the marks stay real under FakeTensorMode
                deepcopy(self._table_seal.marks, memo)
            twin.__setstate__(deepcopy(kind.__getstate__(self), memo))

        holding([self._table_gate], copy)
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_table_gate": Gate(), "_table_misses": Tally()})
        seal = vars(self).pop("_seal_state", None)
        self._table_seal = self._first_seal() if seal is None else Seal(*seal)

    def _entry_names(self) -> Sequence[str]:
        raise NotImplementedError

    def _sealed_rows(self) -> Tensor:
        raise NotImplementedError

    def _follow_rows(self, rows: Tensor) -> None:
        """Keep the seal with the rows. A reader's may be stale, so it looks again, locked."""
        if self._table_seal.has_moved(rows):
            holding([self._table_gate], lambda: self._table_seal.follow(self._sealed_rows()))

    def _load_entries(self, state: dict[str, Any], assign: bool) -> None:
        """Load the entries, or raise `ValueError` with nothing changed."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # torch runs the user's hooks, then ours, and then loads what a subclass may have added.
        keys, missing, lacking = {prefix + x for x in self._entry_names()}, rest[2], list[str]()

        def load(*_: Any) -> None:
            names = self._entry_names()
            state = {x: state_dict.pop(prefix + x) for x in names if prefix + x in state_dict}
            lacking.extend([] if state else [prefix + x for x in names if x != "format"])
            try:
                if state:
                    self._load_entries(state, rest[0].get("assign_to_params_buffers", False))
            except (RuntimeError, ValueError) as error:
                rest[-1].append(f"the {self._described_as} {prefix[:-1]!r} was not loaded: {error}")

        load_all = partial(super()._load_from_state_dict, state_dict, prefix, *rest)
        holding([self._table_gate], partial(_torch.with_last_load_hook, self, load, load_all))
        missing[:] = [key for key in missing if key not in keys] + lacking

    def _replace_state(
        self, tensors: dict[str, Tensor], assign: bool, ids: IdSummary, adopt: Callable[[], None]
    ) -> None:
        """Load checked tensors, and then ``adopt`` the rest, which must be safe to repeat."""
        old = {name: getattr(self, name) for name in tensors}
        if not assign and any(map(would_crash, old.values(), tensors.values())):
            raise ValueError(READ_ONLY)

        def write() -> bool:
            for name, tensor in tensors.items():
                if (new := _loaded(old[name], tensor, assign)) is not getattr(self, name):
                    setattr(self, name, new)
            return True

        self._rewrite(tensors, write, not assign, ids, adopt)

    def _rewrite(
        self,
        names: Iterable[str],
        write: Callable[[], bool],
        in_place: bool,
        ids: IdSummary,
        adopt: Callable[[], None],
    ) -> None:
        """Write the named tensors and, unless ``write`` says that it did not, ``adopt``."""
        old = [(name, x := getattr(self, name), _torch.version(x)) for name in names]
        has_written = False

        def change() -> None:
            nonlocal has_written
            if in_place:
                self._table_seal.follow(self._sealed_rows())
                self._table_seal.open(*ids[:2])
            if has_written := write():
                adopt()
                self._table_seal.follow(self._sealed_rows())
                self._table_seal.close(*ids)
            else:
                self._table_seal.cancel()

        def redo() -> None:
            kept = (getattr(self, name) is x and 0 <= v == _torch.version(x) for name, x, v in old)
            change() if has_written or not all(kept) else self._table_seal.cancel()

        self._table_gate.change(change, redo)


def _loaded(old: Tensor, new: Tensor, assign: bool) -> Tensor:
    """A parameter or buffer after torch's own way of loading it."""
    holder: Any = nn.Module()
    is_parameter = isinstance(old, nn.Parameter)
    (holder.register_parameter if is_parameter else holder.register_buffer)("rows", old)
    # Outside inference mode, torch would write to an inference tensor and then raise.
    mode: Any = torch.inference_mode() if old.is_inference() and not assign else nullcontext()
    with mode, record.swappable(old):
        holder.load_state_dict({"rows": new}, assign=assign)
    return holder.rows
