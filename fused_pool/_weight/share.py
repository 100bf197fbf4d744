"""The type of one rank's rows of a sharded table: of its weight, gradient or optimizer state.

Tools take an ordinary tensor for one of several equal copies. This type sees every operator, also
from native code such as DDP's. What treats each row by itself runs, and gives the same type. A norm
covers all the ranks. Whatever else could take these rows for the table is refused.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _torch
from .._core import ranks
from .._core.layout import WHOLE, Place
from . import draws, record, rowwise

FORMAT_VERSION = 1  # of pickles, which call `restored`
_GRAD: Any = Tensor.grad
_SIZE: Any = Tensor.size


class Shard(NamedTuple):
    """Whose rows a `Share` has."""

    place: Place
    rows: int | None  # of the whole table; None for a sparse gradient's values, which lack some
    process: int  # the rank in the default group
    group: ranks.Group = None
    weight: int = 0  # its id()

    def gathered(self, value: Tensor) -> Tensor:
        """Each rank's one value."""
        if self.place.world == 1:
            return value.reshape(1)
        if (dist.get_rank(self.group), dist.get_world_size(self.group)) != self.place:
            raise _foreign(self)
        message = value.reshape(1).to(ranks.carrier([value], self.group))
        return torch.cat(ranks.gather(message, self.group)).to(value.device)

    def norm(self, own: Tensor, order: float) -> Tensor:
        """The whole table's norm, from that of this rank's rows."""
        return torch.linalg.vector_norm(self.gathered(own), order).view(own.shape)


def _refusal(what: str) -> ValueError:
    return ValueError(
        f"{what} is refused for a sharded table's weight, gradient or optimizer state, which holds "
        "only this rank's rows. Norms and arithmetic within rows work, and to_local() gives a "
        "plain tensor. For DistributedDataParallel, call fused_pool.distributed.shard_tables last, "
        "on the very module that it wraps. Give fully_shard the tables as ignored_params, keep "
        "them out of ZeroRedundancyOptimizer, and do not shard one that is tied to another layer"
    )


def _foreign(shard: Shard) -> ValueError:
    return ValueError(
        f"this tensor has the rows of a sharded table that belong to rank {shard.place.rank} of "
        f"{shard.place.world}, and cannot stand for others. Move state between ranks with "
        "fused_pool.distributed.save and load"
    )


class Share(Tensor):
    """One rank's rows of a sharded table. As a weight, it counts as a Parameter."""

    _shard: Shard
    _delayed_in = -1  # the backward pass that has left a weight's gradient for its end
    __torch_function__ = _torch.no_torch_function

    def to_local(self) -> Tensor:
        """This rank's rows as a plain tensor on the same memory, which autograd sees through."""
        _before_write(self)
        return retyped(self, None)

    @property  # type: ignore[override]
    def grad(self) -> Any:
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        _GRAD.__set__(self, retyped(value, self._shard) if type(value) is Tensor else value)

    @grad.deleter
    def grad(self) -> None:
        _GRAD.__delete__(self)

    def size(self, dim: Any = None) -> Any:
        """As torch's, but ``size(0)`` counts all ranks' rows, since Xavier's scale comes from it."""
        if dim == 0 and _has_all_rows(self):
            return self._shard.rows
        return _SIZE(self) if dim is None else _SIZE(self, dim)

    def to(self, *arguments: Any, **options: Any) -> Tensor:  # type: ignore[override]
        # It is all that torch's optimizers ask of a state that they load.
        if dist.is_initialized() and dist.get_rank() != self._shard.process:
            raise _foreign(self._shard)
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
            raise _refusal(what)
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
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(x is not Share for x in types):
            return NotImplemented
        return _serve(func, args, kwargs or {})


def shard_of(x: Any) -> Shard | None:
    return x._shard if type(x) is Share else None


def check_place(x: Any, weight: Tensor) -> None:
    """Raise if a tensor says that it has other rows than a weight has."""
    theirs, own = shard_of(x), shard_of(weight)
    if theirs and theirs.place != (own.place if own else WHOLE):
        raise _foreign(theirs)


def local(x: Any) -> Any:
    """For our own code: a share's rows as a plain tensor without a graph, or anything else as is."""
    if type(x) is not Share:
        return x
    with _torch.without_dispatch():
        return x.detach()


def typed(x: Tensor, shard: Shard | None) -> Tensor:
    """An alias of a plain tensor that says whose rows it has, if they are a shard's."""
    if shard is None:
        return x
    share = _torch.make_subclass(Share, x)
    share._shard = shard
    return share


def retyped(x: Tensor, shard: Shard | None) -> Tensor:
    """`typed` or `local`, in the autograd graph."""
    if x.requires_grad and torch.is_grad_enabled():
        return _Retyped.apply(x, shard)
    return typed(local(x), shard)


class _Retyped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shard: Shard | None) -> Tensor:
        ctx.shard = shard_of(x)
        return typed(local(x).detach(), shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return retyped(grad, ctx.shard), None


def _like(plain: Tensor, shard: Shard) -> Tensor:
    share = typed(plain, shard)
    return nn.Parameter(share, plain.requires_grad) if isinstance(plain, nn.Parameter) else share


def restored(version: int, plain: Tensor, rank: int, world: int, *rest: Any) -> Tensor:
    """A pickled share."""
    if version > FORMAT_VERSION:
        raise ValueError(f"a shard's tensor has format version {version}: upgrade fused_pool")
    return _like(plain, Shard(Place(rank, world), *rest))


def adopt(weight: Tensor, place: Place, rows: int, group: ranks.Group) -> None:
    """Make a Parameter say whose rows it has. It stays the same object, with the same hooks."""
    if type(weight) is not Share:
        grad, own = weight.grad, vars(weight).copy()
        new = nn.Parameter(typed(weight, Shard(place, rows, 0)), weight.requires_grad)
        record.swap(weight, new)
        vars(weight).update(own)
        weight.grad_dtype, weight.grad = new.grad_dtype, grad
    elif weight._shard.place != place:
        raise _foreign(weight._shard)
    process = dist.get_rank() if dist.is_initialized() else place.rank
    vars(weight)["_shard"] = Shard(place, rows, process, group, id(weight))
    for hooks in _torch.renewed_hooks(weight):
        plain = {key: x for key, x in hooks.items() if getattr(x, "func", None) is not _when_due}
        hooks.update({key: partial(_when_due, hook) for key, hook in plain.items()})


def _when_due(hook: Callable[[Tensor], Any], given: Tensor | None) -> Any:
    """In DDP, autograd first comes by without the gradient, which the ranks exchange later."""
    is_early = given is None or getattr(given, "_delayed_in", None) == _torch.backward_pass()
    return None if is_early else hook(given)  # type: ignore[arg-type]


def _has_all_rows(x: Share) -> bool:
    place, rows, *_ = x._shard
    return rows is not None and x.shape[:1] == (place.rows_of(rows),)


def _before_write(x: Share) -> None:
    """Tell the publisher, if these may be the weight's rows."""
    own = record.records.get(x._shard.weight, record.nobody)()
    journal = own and not x.is_sparse and own.journal()
    if journal and journal.table.untyped_storage() is x.untyped_storage():
        journal.expose()


def _tensors(x: Any) -> list[Any]:
    return [x] if isinstance(x, Tensor) else list(x) if isinstance(x, list | tuple) else []


def _serve(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operator = rowwise.described(func)
    if operator.sort == "composite":  # as they arrive in inference mode
        return func.decompose(*args, **kwargs)
    if operator.is_batched and len(args[0]) > 1:
        return _one_by_one(func, args, kwargs)
    call = operator.bound(args, kwargs)
    shares = [x for given in call.values() for x in _tensors(given) if type(x) is Share]
    first, sort = shares[0], operator.sort
    shard, run = first._shard, partial(_plainly, func, args, kwargs)
    if sort == "masked":  # as in `x[x > 1] = 1`
        are_masks = all(type(x) is Share and x.dtype is torch.bool for x in call["indices"])
        sort = "elementwise" if are_masks and not call["values"].dim() else "mixing"
    if sort == "unscale":
        run()
        return agree_on_overflow([x._shard for x in shares], call["found_inf"])
    for x in shares[1:]:
        check_place(x, first)
    written = [x for name in operator.written for x in _tensors(call[name])]
    for x in written:
        _before_write(x) if type(x) is Share else None
    if sort in ("normal", "uniform") and first.layout is torch.strided and _has_all_rows(first):
        return _drawn(first, operator, call)
    if shard.place.world == 1 and sort not in ("elementwise", "values", "view", "new"):
        return run()
    along = rowwise.axes(call.get("dim"), first.dim())
    if sort in ("norm", "truth") and len(along) == first.dim() and not written:
        return _over_all_ranks(first, operator, call, run)
    if sort == "fact":
        return run()
    is_whole_slice = operator.name == "slice" and call["step"] == 1 and not call["start"]
    is_along = sort in ("along", "norm", "truth") and (
        0 not in along or (is_whole_slice and (call["end"] is None or call["end"] >= 2**62))
    )
    is_copy = operator.name == "copy" or "out" in operator.written
    # A plain tensor may add rows up, as an optimizer's stored state must. A bucket may not.
    is_leak = any(type(x) is not Share and (is_copy or _torch.is_view(x)) for x in written)
    is_known = is_along or sort in ("elementwise", "values", "view", "new")
    if shard.place.world > 1 and (is_leak or not is_known or _is_norms_backward()):
        raise _refusal("a norm's gradient" if is_known and not is_leak else f"`{func}`")
    result = run()
    if written:
        return result
    if isinstance(result, Tensor):
        return _result(result, shares, sort, func)
    return [_result(x, shares, sort, func) for x in result]


def _plainly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with _torch.without_dispatch():
        return func(*args, **kwargs)


def _is_norms_backward() -> bool:
    """Its right value needs the mean of the ranks' factors, which autograd would not take."""
    return (node := _torch.running_node()) is not None and "NormBackward" in node.name()


def _result(x: Tensor, shares: list[Share], sort: str, func: Any) -> Tensor:
    """The result as a share, if its first axis still goes over this rank's rows."""
    first, shard = shares[0], shares[0]._shard
    if sort == "values":
        return typed(x, shard._replace(rows=None))
    is_alike = x.shape[:1] == first.shape[:1]
    if sort == "new":
        return typed(x, shard) if is_alike and x.dim() == first.dim() else x
    if sort == "view" and x.dim() == 1 and first.dim() > 1:
        return typed(x, shard._replace(rows=None))
    if is_alike and (sort != "elementwise" or all(own.dim() == x.dim() for own in shares)):
        return typed(x, shard)
    if shard.place.world == 1:
        return x
    raise _refusal(f"`{func}` with a result of shape {list(x.shape)}")


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operator on lists, for each share alone and for the other tensors together."""
    count = len(args[0])
    lists = [x for x in args if isinstance(x, list | tuple) and len(x) == count]
    own = [[i] for i in range(count) if any(type(x[i]) is Share for x in lists)]
    others, results = sorted({*range(count)} - {i for (i,) in own}), {}

    def part(x: Any, chosen: list[int]) -> Any:
        if isinstance(x, Tensor) and x.shape == (count,):  # a number for each item
            return x[chosen]
        return [x[i] for i in chosen] if any(x is listed for listed in lists) else x

    for chosen in filter(None, [*own, others]):
        out = func(*(part(x, chosen) for x in args), **kwargs)
        results |= dict(zip(chosen, out or (), strict=False))
    return [results[i] for i in range(count)] if results else None


def _drawn(x: Share, operator: rowwise.Operator, call: dict[str, Any]) -> Tensor:
    if not operator.written:
        if not operator.name.endswith("_like"):
            raise _refusal(f"`{operator.name}`")
        x = torch.empty_like(x, dtype=call["dtype"], device=call["device"])  # type: ignore[assignment]
    a, b = call.get("mean", call.get("from", 0)), call.get("std", call.get("to", 1))
    draws.redraw(local(x), x._shard.place, operator.sort == "normal", a, b, call.get("generator"))
    return x


def _over_all_ranks(
    x: Share, operator: rowwise.Operator, call: dict[str, Any], run: Callable[[], Any]
) -> Any:
    if operator.sort == "truth":
        own = run()
        return getattr(x._shard.gathered(own.byte()), operator.name)().to(own).view(own.shape)
    order = call.get("ord", call.get("p"))
    if not (order := 2 if order is None else order) > 0:
        raise _refusal(f"a norm of order {order}")
    if x.numel() and not (x.is_sparse and not _torch.coo_parts(local(x))[1].numel()):
        (own,) = _tensors(run())
    else:  # which has no maximum
        shape = [1] * x.dim() if call.get("keepdim") else []
        own = torch.zeros(shape, dtype=call.get("dtype") or x.dtype, device=x.device)
    whole = x._shard.norm(own, order)
    return [whole] if operator.is_batched else whole


def agree_on_overflow(shards: list[Shard], found: Tensor) -> None:
    """Tell `GradScaler` on every rank of an overflow that it has found on any."""
    for shard in {x.group: x for x in shards}.values():
        found.copy_(shard.gathered(found).max())


torch.serialization.add_safe_globals([restored])
