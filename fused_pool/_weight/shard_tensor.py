"""The tensor subclass for one rank's shard of a table's weight, gradient or optimizer state.

Tools such as DDP assume that an ordinary tensor is replicated on every rank. This type sees every
operator, also from native code. An operator that treats each row by itself runs, and returns the
same type. A norm is reduced over all the ranks. Anything else that could mistake the shard for the
whole table raises.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import WHOLE, Place
from . import draws, record, rowwise
from .shard import Shard, agree_on_overflow, refusal

FORMAT_VERSION = 1  # of pickles, which call `restored`
_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_SIZE: Any = Tensor.size


class ShardTensor(Tensor):
    """One rank's rows of a sharded table. As a weight, it counts as a Parameter."""

    _shard: Shard
    _delayed_in = -1  # the backward pass that has delayed this weight's gradient to its end
    __torch_function__ = _torch.no_torch_function

    def to_local(self) -> Tensor:
        """This rank's rows as a plain tensor on the same memory, which autograd sees through."""
        _before_write(self)
        return retyped(self, None)

    @property
    def grad(self) -> Any:
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        _GRAD.__set__(self, retyped(value, self._shard) if type(value) is Tensor else value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)

    @property
    def data(self) -> Any:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Any) -> None:
        check_place(value, self)
        if self._shard.place.world > 1 and not (shard_of(value) and len(value) == len(self)):
            raise refusal("assigning other rows to .data, in place of copying this rank's into it,")
        _DATA.__set__(self, value)

    @property
    def __create_write_items__(self) -> Any:
        """Refuses `torch.distributed.checkpoint`, which would save only one rank's shard."""
        if self._shard.place.world > 1:
            return partial(_refuse, "saving it, other than by fused_pool.distributed.save,")
        raise AttributeError

    def size(self, dim: Any = None) -> Any:
        """As torch's, but ``size(0)`` counts all ranks' rows, as Xavier's scale needs."""
        if dim == 0 and self._shard.is_all_of(self):
            return self._shard.rows
        return _SIZE(self) if dim is None else _SIZE(self, dim)

    def to(self, *arguments: Any, **options: Any) -> Tensor:
        # torch's optimizers call only this on a state that they load, so the rank is checked here.
        if dist.is_initialized() and dist.get_rank() != self._shard.process:
            raise self._shard.misplaced()
        return super().to(*arguments, **options)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        return super().register_hook(partial(_when_due, hook))

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        return super().register_post_accumulate_grad_hook(partial(_when_due, hook))

    def tolist(self) -> Any:
        return self._whole("tolist()").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._whole("numpy()").numpy(force=force)

    def _whole(self, what: str) -> Tensor:
        if self._shard.place.world > 1:
            raise refusal(what)
        return self.to_local()

    def __repr__(self) -> str:  # type: ignore[override]
        rank, world = self._shard.place
        return f"Rows of rank {rank} of {world}:\n{local(self)!r}"

    def _plain(self) -> Tensor:
        if isinstance(self, nn.Parameter):
            return nn.Parameter(local(self), self.requires_grad)
        return local(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _like(copy.deepcopy(self._plain(), memo), self._shard)

    def __reduce_ex__(self, protocol: Any) -> Any:
        place, rows, process, *_ = self._shard
        if place.world == 1:
            return self._plain().__reduce_ex__(protocol)
        return restored, (FORMAT_VERSION, self._plain(), *place, rows, process)

    @classmethod
    @_torch.untraced
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(x is not ShardTensor for x in types):
            return NotImplemented
        return _serve(func, args, kwargs or {})


def _refuse(what: str, *_: Any) -> None:
    raise refusal(what)


def shard_of(x: Any) -> Shard | None:
    return x._shard if type(x) is ShardTensor else None


def check_place(x: Any, weight: Tensor) -> None:
    """Raise if ``x`` is a shard of other rows than ``weight`` holds."""
    theirs, own = shard_of(x), shard_of(weight)
    if theirs and theirs.place != (own.place if own else WHOLE):
        raise theirs.misplaced()


def local(x: Any) -> Any:
    """A shard as a plain, detached tensor, for internal use. Anything else passes through."""
    if type(x) is not ShardTensor:
        return x
    with _torch.without_dispatch():
        return x.detach()


def typed(x: Tensor, shard: Shard | None) -> Tensor:
    """An alias of a plain tensor as a `ShardTensor`, or the tensor itself if ``shard`` is None."""
    if shard is None:
        return x
    result = _torch.make_subclass(ShardTensor, x)
    result._shard = shard
    return result


def retyped(x: Tensor, shard: Shard | None) -> Tensor:
    """Like `typed`, or `local` if ``shard`` is None, but differentiable."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Retyped.apply(x, shard)
    return typed(local(x), shard)


class _Retyped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Shard | None) -> Tensor:
        ctx.shard = shard_of(x)
        return typed(local(x).detach(), shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return retyped(grad, ctx.shard), None


def _like(plain: Tensor, shard: Shard) -> Tensor:
    result = typed(plain, shard)
    return nn.Parameter(result, plain.requires_grad) if isinstance(plain, nn.Parameter) else result


def restored(version: int, plain: Tensor, rank: int, world: int, *rest: Any) -> Tensor:
    """Rebuild a `ShardTensor` from its pickle."""
    if version > FORMAT_VERSION:
        raise ValueError(f"a shard's tensor has format version {version}: upgrade fused_pool")
    return _like(plain, Shard(Place(rank, world), *rest))


def adopt(weight: Tensor, place: Place, rows: int, group: ranks.Group) -> None:
    """Turn a Parameter into a `ShardTensor`. It stays the same object, with the same hooks."""
    if len(weight) != place.rows_of(rows) and place.world > 1:
        raise refusal(f"a weight of {len(weight)} rows in place of {place.rows_of(rows)}")
    if type(weight) is not ShardTensor:
        grad = weight.grad
        new = nn.Parameter(typed(weight, Shard(place, rows, 0)), weight.requires_grad)
        record.refill(weight, new)
        weight.grad_dtype, weight.grad = new.grad_dtype, grad
    elif weight._shard.place != place:
        raise weight._shard.misplaced()
    process = dist.get_rank() if dist.is_initialized() else place.rank
    vars(weight)["_shard"] = Shard(place, rows, process, group, id(weight))
    for hooks in _torch.rejoin_hooks(weight):
        plain = {key: x for key, x in hooks.items() if getattr(x, "func", None) is not _when_due}
        hooks.update({key: partial(_when_due, hook) for key, hook in plain.items()})


def _when_due(hook: Callable[[Tensor], Any], given: Tensor | None) -> Any:
    """Call a user's hook, except on autograd's early visit under DDP, which has no gradient."""
    is_early = given is None or getattr(given, "_delayed_in", None) == _torch.backward_pass()
    return None if is_early else hook(given)  # type: ignore[arg-type]


def _before_write(x: ShardTensor) -> None:
    """Warn the table's journal, if it has one and ``x`` shares the weight's memory."""
    own = record.records.get(x._shard.weight, record.nobody)()
    journal = own and not x.is_sparse and own.journal()
    if journal and journal.table.untyped_storage() is x.untyped_storage():
        journal.expose()


def _is_shard_tensor(x: Any) -> bool:
    return type(x) is ShardTensor


def _serve(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operator = rowwise.described(func)
    if operator.sort == "composite":  # as they arrive in inference mode
        return func.decompose(*args, **kwargs)
    if operator.is_batched and len(args[0]) > 1:
        return rowwise.in_parts(func, args, kwargs, _is_shard_tensor)
    call, run = operator.bound(args, kwargs), partial(_plainly, func, args, kwargs)
    first, *others = shards = list(filter(_is_shard_tensor, rowwise.tensors(*call.values())))
    sort, is_alone = (
        operator.sort_of(call, first.dim(), _is_shard_tensor),
        first._shard.place.world == 1,
    )
    if sort == "unscale":
        run()
        return agree_on_overflow([x._shard for x in shards], call["found_inf"])
    for x in others:
        check_place(x, first)
    for x in filter(_is_shard_tensor, rowwise.tensors(*map(call.get, operator.written))):
        _before_write(x)
    if sort in ("normal", "uniform") and first._shard.is_all_of(first):
        return _drawn(first, operator, call)
    if sort in ("norm", "truth") and not is_alone:
        return _over_all_ranks(first, operator, call, run)
    if sort == "fact" or (is_alone and sort not in rowwise.KEEPING):
        return run()
    if sort not in rowwise.KEEPING:
        raise refusal(f"`{func}`")
    # A norm's gradient needs the mean of the ranks' factors, which autograd would not take.
    if not is_alone and (node := _torch.running_node()) and "NormBackward" in node.name():
        raise refusal("a norm's gradient")
    if (result := run()) is None or operator.written:
        return result
    each = [_result(x, shards, sort, func) for x in rowwise.tensors(result)]
    return each[0] if isinstance(result, Tensor) else each


def _plainly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.without_dispatch():
        return func(*args, **kwargs)


def _result(x: Tensor, shards: list[ShardTensor], sort: str, func: Any) -> Tensor:
    """The result as a `ShardTensor`, if its first axis still goes over this rank's rows."""
    first, shard = shards[0], shards[0]._shard
    if sort == "values" or (sort == "view" and x.dim() == 1 < first.dim()):
        return typed(x, shard._replace(rows=None))
    is_free = sort in ("view", "along")  # to change the number of axes
    if x.shape[:1] == first.shape[:1] and (is_free or {own.dim() for own in shards} == {x.dim()}):
        return typed(x, shard)
    if sort == "new" or shard.place.world == 1:
        return x
    raise refusal(f"`{func}` with a result of shape {list(x.shape)}")


def _drawn(x: Any, operator: rowwise.Operator, call: dict[str, Any]) -> Tensor:
    if not operator.written:
        x = torch.empty_like(x, dtype=call["dtype"], device=call["device"])
    a, b = call.get("mean", call.get("from", 0)), call.get("std", call.get("to", 1))
    draws.redraw(local(x), x._shard.place, operator.sort == "normal", a, b, call.get("generator"))
    return x


def _over_all_ranks(
    x: ShardTensor, operator: rowwise.Operator, call: dict[str, Any], run: Callable[[], Any]
) -> Any:
    if operator.sort == "truth":
        own = run()
        return getattr(x._shard.gathered(own.byte()), operator.name)().to(own).view(own.shape)
    order = call.get("ord", call.get("p"))
    if not (order := 2 if order is None else order) > 0:
        raise refusal(f"a norm of order {order}")
    if (_torch.coo_parts(local(x))[1] if x.is_sparse else x).numel():
        (own,) = rowwise.tensors(run())
    else:  # which has no maximum
        shape = [1] * x.dim() if call.get("keepdim") else []
        own = torch.zeros(shape, dtype=call.get("dtype") or x.dtype, device=x.device)
    whole = x._shard.norm(own, order)
    return [whole] if operator.is_batched else whole


torch.serialization.add_safe_globals([restored])
