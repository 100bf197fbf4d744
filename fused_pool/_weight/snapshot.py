"""A table's rows as they were at one moment, for a value that is computed from them later."""

import torch
from torch import Tensor

from .. import _torch
from .._extension import ops

_BLOCK = 4096


class Snapshot:
    """The rows of a guarded weight, which are copied only before they may change."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._version = weight, _torch.version(weight)
        self._copy: Tensor | None = None
        self._is_exposed = False  # someone may have written to the weight, unseen by its version
        with _torch.without_subclasses():
            has_aliases = _torch.has_aliases(weight)
        if has_aliases:
            self.expose()

    def _live(self) -> Tensor:
        with _torch.without_subclasses():
            return self._weight.detach()

    def _is_unwritten(self) -> bool:
        return _torch.version(self._weight) == self._version

    def rows(self) -> Tensor:
        if self._copy is not None:
            return self._copy
        if not self._is_unwritten():
            raise RuntimeError(
                "native code, such as a script module, changed a fused table in place while its "
                "squares or their gradient were still to be computed"
            )
        return self._live()

    def keep(self) -> None:
        """Copy the rows, which are about to be stepped."""
        if self._copy is None and self._is_unwritten():
            with _torch.without_modes(), torch.inference_mode(False):
                rows = self._live()
                if rows.is_cpu:  # from our cache, since fresh pages cost more than the copy
                    self._copy = ops._cpu_empty(list(rows.shape), rows.dtype).copy_(rows)
                else:
                    self._copy = rows.clone()

    def expose(self) -> None:
        """Copy the rows, which are about to be handed to someone."""
        self.keep()
        self._is_exposed = True

    def is_current_in(self, weight: Tensor) -> bool:
        """Whether they were taken from this weight, and it still has these very rows."""
        if weight is not self._weight:
            return False
        if not (self._is_unwritten() and self._is_exposed):
            return self._is_unwritten()
        old, new = self.rows(), self._live()
        return (old.dtype, old.device) == (new.dtype, new.device) and torch.equal(old, new)


def sum_of_squares(rows: Tensor) -> Tensor:
    """It takes one parallel read, and goes by blocks, since one long sum would lose digits."""
    flat = rows.reshape(-1)
    blocks, rest = flat.tensor_split([len(flat) // _BLOCK * _BLOCK])
    norms = torch.linalg.vector_norm(blocks.view(-1, _BLOCK), dim=1)
    return norms.square().sum() + rest.square().sum()
