"""The interface of a back end, with an implementation in plain tensor operations for any device."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.bags import NO_PADDING, Bags, Lookup, Options, row_sparse, sum_dtype
from .._core.checks import checked_entries
from .._core.entries import Entries
from .._core.modes import SUM, UNPOOLED, Mode
from .._core.packed import Packed
from .._core.parts import Erasure, Gradient, Part, Product, Rows
from .._torch import coo_parts
from .idle import Lag
from .rules import Update, round_at_random

_BLOCK_ELEMENTS = 1 << 20

Pooled = tuple[Tensor, Sequence[Tensor | None]]  # results side by side, and each one's argmax


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _blocks(count: int, dim: int) -> Iterator[slice]:
    """Runs of entries short enough that no ids × dim temporary is ever made."""
    step = max(_BLOCK_ELEMENTS // dim, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _entries(bags: Bags, rows: int, dim: int) -> Entries:
    return checked_entries(bags, rows, dim).without(bags.padding)


def scaled(sums: Tensor, bag: Tensor, weights: Tensor | None, mode: Mode) -> Tensor:
    """Divide each bag's row by the mode's denominator, given each entry's bag and weight."""
    if mode.denominator is None:
        return sums
    dtype = widest_float(sums.device)
    weights = torch.ones_like(bag, dtype=dtype) if weights is None else weights.to(dtype)
    totals = weights.new_zeros(len(sums)).index_add_(0, bag, mode.denominator.term(weights))
    return mode.denominator.divide(sums, totals)


def written(rows: Rows, gradient: Gradient) -> Tensor:
    """The tensor of a gradient that has these sorted, distinct rows."""
    values = rows.values.to(gradient.dtype)
    if gradient.sparse:
        return row_sparse(rows.indices, values, gradient.shape)
    return values.new_zeros(gradient.shape).index_copy_(0, rows.indices[0], values)


def _maxima(
    table: Tensor, entries: Entries, count: int, with_argmax: bool
) -> tuple[Tensor, Tensor | None]:
    dim = table.shape[1]
    blocks = list(_blocks(len(entries.bag), dim))
    out = table.new_full((count, dim), -torch.inf)
    for block in blocks:
        bag = entries.bag[block, None].expand(-1, dim)
        out.scatter_reduce_(0, bag, table.index_select(0, entries.row[block]), "amax")
    empty = (torch.bincount(entries.bag, minlength=count) == 0)[:, None]
    out.masked_fill_(empty, 0)
    if not with_argmax:
        return out, None

    never = torch.iinfo(torch.int32).max
    argmax = torch.full_like(out, never, dtype=torch.int32)
    for block in blocks:
        values = table.index_select(0, entries.row[block])
        ties = (values == out.index_select(0, entries.bag[block])) | values.isnan()
        positions = torch.where(ties, entries.position[block, None].int(), never)
        argmax.scatter_reduce_(0, entries.bag[block, None].expand(-1, dim), positions, "amin")
    return out, argmax.masked_fill_(empty, -1)


class Backend:
    """The ``torch`` back end, and the base of the others, which override what they do faster.

    A back end has three products of the bags × rows matrix ``A``, and sums and steps from a
    gradient's parts, all without autograd. Shapes, dtypes and devices have been checked; values
    have not, and each method must raise as `checked_entries` does. Per-id weights are shaped like
    the ids, in `sum_dtype`.
    """

    name = "torch"
    deterministic = True
    takes_quantised = True
    is_queued = False  # `keep`, `summed` and the updates return without waiting for the device

    def unavailable(self) -> str | None:
        """Why the back end cannot run on this machine, if so."""
        return None

    def load(self) -> str | None:
        """Load what calls need, which `unavailable` must not do. Returns why that fails, if so."""
        return self.unavailable()

    def refusal(self, table: Tensor, mode: Mode) -> str | None:
        """Why the back end cannot serve this call, if so."""
        return None

    def alert_if_nondeterministic(self) -> None:
        if self.deterministic or not torch.are_deterministic_algorithms_enabled():
            return
        message = (
            f"backend {self.name!r} does not promise the same bits in every run, but "
            "torch.use_deterministic_algorithms(True) is set; use the default back end"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)

    def pool(self, lookups: Sequence[Lookup], with_argmax: bool) -> Pooled:
        """``A @ table`` for each lookup, side by side. A quantised table's is the only one.

        For max, if asked, each also gives its maxima's int32 positions in the ids, or -1.
        """
        results = [self._pool_one(x.as_product(), with_argmax) for x in lookups]
        outs, all_argmax = zip(*results, strict=True)
        return outs[0] if len(outs) == 1 else torch.cat(outs, 1), all_argmax

    def _pool_one(self, lookup: Lookup, with_argmax: bool) -> tuple[Tensor, Tensor | None]:
        (table, weights, bags, options), dim = lookup, lookup.table.shape[1]
        entries = _entries(bags, *table.shape)
        if isinstance(table, Packed):  # so that each row is dequantised once
            rows, places = entries.row.unique(return_inverse=True)
            table, entries = table.index_select(0, rows), entries._replace(row=places)
        if options.mode is UNPOOLED:
            out = table.new_zeros((bags.size(), dim))
            return out.index_copy_(0, entries.bag, table.index_select(0, entries.row)), None
        if options.mode.is_max:
            return _maxima(table, entries, bags.size(), with_argmax)
        if weights is not None:
            weights = weights.reshape(-1)[entries.position]
        sums = table.new_zeros((bags.size(), dim), dtype=sum_dtype(table.dtype))
        for block in _blocks(len(entries.bag), dim):
            values = table.index_select(0, entries.row[block]).to(sums.dtype)
            if weights is not None:
                values *= weights[block, None]
            sums.index_add_(0, entries.bag[block], values)
        return scaled(sums, entries.bag, weights, options.mode).to(table.dtype), None

    def multiply(self, products: Sequence[Product]) -> list[Rows]:
        """``Aᵀ @ grad`` for each product, as sorted, distinct rows."""
        return list(map(self._multiply_one, products))

    def _multiply_one(self, product: Product) -> Rows:
        (grad, bags, weights, argmax, options, rows), dim = product, product.grad.shape[1]
        entries = _entries(bags, rows, dim)
        if weights is not None:
            weights = weights.reshape(-1)[entries.position]
        grad = scaled(grad.to(sum_dtype(grad.dtype)), entries.bag, weights, options.mode)
        touched, group, counts = entries.row.unique(return_inverse=True, return_counts=True)
        sums = grad.new_zeros((len(touched), dim))
        for block in _blocks(len(entries.bag), dim):
            values = grad.index_select(0, entries.bag[block])
            if weights is not None:
                values *= weights[block, None]
            if argmax is not None:
                lost = argmax.index_select(0, entries.bag[block]) != entries.position[block, None]
                values.masked_fill_(lost, 0)
            sums.index_add_(0, group[block], values)
        if options.by_frequency:
            sums /= counts[:, None]
        return Rows(touched[None], sums)

    def keep(self, gradients: Sequence[Gradient]) -> Sequence[Gradient]:
        """Copy the gradients for deferral, so that no later write by the caller reaches them."""
        products = [part for x in gradients for part in x.parts if isinstance(part, Product)]
        sums = iter(self.multiply(products) if products else ())
        return [
            x._replace(parts=tuple(next(sums) if isinstance(p, Product) else p for p in x.parts))
            for x in gradients
        ]

    def accumulate(self, gradients: Sequence[Gradient]) -> list[Tensor]:
        """Each gradient as a new tensor, rounded once. A sparse one has sorted, distinct rows."""
        results = []
        for given, kept in zip(gradients, Backend.keep(self, gradients), strict=True):
            is_sorted = list(map(type, given.parts)) == [Product]
            rows: Any = kept.parts[0] if is_sorted else self._joined(kept.parts, kept.shape[0])
            results.append(written(rows, given))
        return results

    def summed(self, gradients: Sequence[Gradient]) -> list[Rows]:
        """Each gradient as new, sorted, distinct rows in the sum dtype, which may be padded."""
        wanted = [x._replace(dtype=sum_dtype(x.dtype), sparse=True) for x in gradients]
        return [Rows(*coo_parts(x)) for x in self.accumulate(wanted)]

    def _joined(self, parts: Sequence[Part], rows: int) -> Rows:
        listed: list[Rows] = []
        for part in parts:
            if isinstance(part, Rows):
                listed.append(part)
            elif isinstance(part, Erasure):
                stays = [~torch.isin(x.indices[0], part.indices) for x in listed]
                listed = [Rows(i[:, k], v[k]) for (i, v), k in zip(listed, stays, strict=True)]
        indices, values = zip(*listed, strict=True)
        return Rows(*self.coalesce(torch.cat(indices, 1), torch.cat(values), rows))

    def dots(self, grad: Tensor, table: Tensor, bags: Bags) -> Tensor:
        """``<grad[bag], table[id]>`` for each id that takes part, and 0 for the others."""
        rows, dim = table.shape
        entries = _entries(bags, rows, dim)
        out = grad.new_zeros(bags.ids.shape)
        for block in _blocks(len(entries.bag), dim):
            values = table.index_select(0, entries.row[block])
            products = grad.index_select(0, entries.bag[block]) * values
            out.view(-1)[entries.position[block]] = products.sum(1)
        return out

    def coalesce(self, indices: Tensor, values: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """Sort ``[1, n]`` indices and sum the values of repeats; `IndexError` if one is outside."""
        faults = ((indices < 0) | (indices >= rows)).any(), (indices.diff() <= 0).any()
        is_outside, is_unsorted = torch.stack(faults).tolist()
        if is_outside:
            raise IndexError("a row is outside the table")
        if not is_unsorted:
            return indices, values
        if values.numel() == 0:
            return (indices := indices.unique()[None]), values[: indices.numel()]
        bags = Bags(indices.T, None, None, False, NO_PADDING)
        product = Product(values.reshape(len(values), -1), bags, None, None, Options(SUM), rows)
        indices, sums = self.multiply([product])[0]
        return indices, sums.view(-1, *values.shape[1:])

    def update_at_once(self, updates: Sequence[Update]) -> bool:
        """Check and apply all the updates, or return False with nothing changed."""
        return False

    def catch_up(self, lag: Lag, ids: Sequence[Tensor], rows: range) -> None:
        """Catch up a range of rows, and the rows of some ids, which may be out of range."""
        raise NotImplementedError(f"the {self.name} back end leaves no rows behind")

    def update(self, update: Update) -> None:
        """Apply an optimizer's rule in place. `Rows` must be sorted, distinct and in the table."""
        if isinstance(grad := update.grad, Gradient):
            if self.update_at_once([update]):
                return
            wanted = grad._replace(dtype=sum_dtype(grad.dtype), sparse=not update.sweeps)
            (total,) = self.accumulate([wanted])
            grad = Rows(*coo_parts(total)) if wanted.sparse else total
            update = update._replace(grad=grad, sweeps=False)
        (indices, values), parameter, states = update.written(), update.parameter, update.states
        if values.numel() == 0 or self.update_at_once([update]):
            return
        if parameter.dim() == 0:
            parameter, values = parameter[None], values[None]
            states = tuple(x if x is None else x[None] for x in states)
        numbers = map(float, vars(update.rule).values())  # a setting may be a tensor
        rule: Any = type(update.rule)(*numbers)
        dtype, generator = sum_dtype(parameter.dtype), None
        if dtype is not parameter.dtype:
            generator = torch.Generator(parameter.device).manual_seed(update.seed)
        for block in _blocks(len(values), values[0].numel()):
            rows = block if indices is None else indices[0, block]
            w, g = parameter[rows].to(dtype), rule.sign * values[block]
            if rule.weight_decay:
                g += rule.weight_decay * w
            own: list[Any] = [x if x is None else x[rows].clone() for x in states]
            w = rule.apply(w, g, *own)
            parameter[rows] = round_at_random(w, parameter.dtype, generator) if generator else w
            for state, new in zip(states, own, strict=True):
                if state is not None:
                    state[rows] = new
        update.mark()
