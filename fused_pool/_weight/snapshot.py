"""A table's rows as they were at one moment, for a value that is computed from them later."""

import torch
from torch import Tensor

from .. import _torch
from .._extension import ops

_BLOCK = 4096


class Snapshot:
    """The rows of a guarded weight, which are copied only when they must outlast a change.

    It does not hold the weight, whose gradient may hold it: Python could not collect that cycle.
    """

    def __init__(self, weight: Tensor) -> None:
        self._key, self._taken_at = id(weight), _torch.version(weight)
        self._is_copy = False
        self._is_exposed = False  # someone may have written to the weight, unseen by its version
        with _torch.without_subclasses():
            has_aliases, self._rows = _torch.has_aliases(weight), weight.detach()
        if has_aliases:
            self.expose()

    def _is_intact(self) -> bool:
        return self._is_copy or _torch.version(self._rows) == self._taken_at

    def rows(self) -> Tensor:
        if not self._is_intact():
            raise RuntimeError(
                "compiled or scripted code changed a fused table in place while its squares were "
                "still to be computed"
            )
        return self._rows

    def keep(self) -> None:
        """Copy the rows, unless that has been done."""
        if not self._is_copy and self._is_intact():
            with _torch.without_modes(), torch.inference_mode(False):
                if (rows := self._rows).is_cpu:  # from our cache: fresh pages cost more than a copy
                    copy = ops._cpu_empty(list(rows.shape), rows.dtype).copy_(rows)
                else:
                    copy = rows.clone()
            self._rows, self._is_copy = copy, True

    def expose(self) -> None:
        """Copy the rows, since the weight is about to be handed to code that may write to it."""
        self.keep()
        self._is_exposed = True

    def is_current_in(self, weight: Tensor) -> bool:
        """Whether the snapshot was taken from this weight, and the weight has not changed since."""
        if (id(weight), _torch.version(weight)) != (self._key, self._taken_at):
            return False
        if not self._is_exposed:
            return True
        with _torch.without_subclasses():
            is_alike = (self._rows.dtype, self._rows.device) == (weight.dtype, weight.device)
            return is_alike and torch.equal(self._rows, weight)


def sum_of_squares(rows: Tensor) -> Tensor:
    """The sum of all the squares, in one parallel read. Summing by blocks limits rounding."""
    flat = rows.reshape(-1)
    blocks, rest = flat.tensor_split([len(flat) // _BLOCK * _BLOCK])
    norms = torch.linalg.vector_norm(blocks.view(-1, _BLOCK), dim=1)
    return norms.square().sum() + rest.square().sum()
