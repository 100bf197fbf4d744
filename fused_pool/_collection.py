"""Many tables and features in one call."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._bags import NO_PADDING, Bags, Lookup
from ._checks import check_bags
from ._eager import eager_pool_many, is_eager, is_plain, pool, pool_many
from ._forms import check_table, padding_row, read_bags
from ._functional import check_options, check_renorm, renormalise, traces_backward
from ._hashed import HashedEmbeddingBag, needs_mapping
from ._listing import listed_ids
from ._modules import EmbeddingBag, set_grad_dtype
from ._quantized import QuantizedEmbeddingBag

_DICT_METHODS = ("items", "keys", "values")


class EmbeddingBagCollection(nn.Module):
    """Pools many features, each from one of several tables, into one ``[B, ΣD]`` tensor.

    Args:
        tables: our bag modules by name: plain, hashed or quantised. Each has its own width, mode
            and padding; they must share a device and a dtype. The collection reads their weights
            and settings and does not call them, so their forward hooks do not run.
        features: the name of each feature's table, in the order of the result. By default each
            table has one feature of its own name.

    Attributes:
        embedding_bags: the tables, so that the state dict has TorchRec's keys.
        columns: each feature's `slice` of the result's second axis.

    Raises:
        TypeError: a table is not one of our bag modules.
        ValueError: there is no feature, a name is unknown or unusable, or the tables differ in
            device or dtype.
    """

    def __init__(
        self, tables: Mapping[str, Any], features: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        if not isinstance(tables, Mapping | nn.ModuleDict) or not isinstance(
            features, Mapping | None
        ):
            raise TypeError("tables must map names to modules, and features names to table names")
        self.embedding_bags = nn.ModuleDict()
        for name, table in tables.items():
            _check_table(name, table, self.embedding_bags)
            self.embedding_bags._modules[name] = table
            if name in _DICT_METHODS:  # "items" is a natural name for a table, so the table wins
                vars(self.embedding_bags)[name] = table
        self._features = {name: name for name in tables} if features is None else dict(features)
        if not self._features:
            raise ValueError("a collection needs at least one table and one feature")

        self.columns: dict[str, slice] = {}
        width = 0
        for feature, name in self._features.items():
            if name not in tables:
                raise ValueError(f"feature {feature!r} names the unknown table {name!r}")
            self.columns[feature] = slice(width, width + tables[name].embedding_dim)
            width += tables[name].embedding_dim
        self._tables()

    def forward(self, inputs: Any) -> Tensor:
        """Pool a batch of B samples into ``[B, ΣD]``.

        ``inputs`` is TorchRec's ``KeyedJaggedTensor``, or maps each feature to ``(ids, offsets)``
        with B+1 offsets, to ``(ids, offsets, weights)``, or to a ``[B, L]`` or jagged tensor.
        Other keys are ignored. Errors are those of `embedding_seq_pool`, and name the feature.
        """
        if torch.compiler.is_compiling() and any(
            isinstance(bag, HashedEmbeddingBag) or (traces_backward(bag.weight) and bag.sparse)
            for bag in self._bags().values()
        ):
            return _untraced_forward(self, inputs)
        return _forward(self, inputs)

    def extra_repr(self) -> str:
        return f"features={self._features}"

    def _bags(self) -> dict[str, Any]:
        return self.embedding_bags._modules

    def _tables(self) -> dict[str, Tensor]:
        tables = {name: bag.weight for name, bag in self._bags().items()}
        kinds = {name: _result_dtype(bag, tables[name]) for name, bag in self._bags().items()}
        first_name, first = next(iter(tables.items()))
        for name, table in tables.items():
            if kinds[name] is not kinds[first_name] or table.device != first.device:
                raise ValueError(
                    f"table {name!r} is {kinds[name]} on {table.device}, but {first_name!r} is "
                    f"{kinds[first_name]} on {first.device}; they must share a dtype and a device"
                )
        return tables


def _result_dtype(bag: Any, table: Tensor) -> torch.dtype:
    return bag._like.dtype if table.dtype is torch.uint8 else table.dtype


def _check_table(name: Any, table: Any, holder: nn.ModuleDict) -> None:
    is_usable = isinstance(name, str) and name and "." not in name
    if not is_usable or (hasattr(holder, name) and name not in _DICT_METHODS):
        raise ValueError(
            f"{name!r} cannot name a table; use a string that has no '.' and is not an attribute "
            "of nn.Module"
        )
    check_member(name, table, (EmbeddingBag, HashedEmbeddingBag, QuantizedEmbeddingBag))


def check_member(name: str, table: Any, kinds: tuple[Any, ...]) -> None:
    if not any(isinstance(table, kind) and type(table).forward is kind.forward for kind in kinds):
        raise TypeError(
            f"table {name!r} is a {type(table).__module__}.{type(table).__name__}; expected "
            f"fused_pool.{' or '.join(kind.__name__ for kind in kinds)} with its own forward "
            "(fused_pool.convert converts torch's)"
        )
    if not isinstance(table, QuantizedEmbeddingBag):
        check_table(table.weight)


def _forward(collection: EmbeddingBagCollection, inputs: Any) -> Tensor:
    features, modules, tables = collection._features, collection._bags(), collection._tables()
    if not torch.compiler.is_compiling():
        for name, bag in modules.items():
            if getattr(bag, "sparse", False):
                set_grad_dtype(tables[name])
    if not isinstance(inputs, Mapping):
        inputs = dict(_split_keyed(inputs))
    if (out := _shortcut(features, modules, tables, inputs)) is not None:
        return out

    lookups = read_features(collection, tables, inputs)
    bags = {feature: modules[name] for feature, name in features.items()}
    renormed = [f for f, bag in bags.items() if getattr(bag, "max_norm", None) is not None]
    raw = [f for f, bag in bags.items() if isinstance(bag, HashedEmbeddingBag)]
    if renormed or raw:  # these change tables, so nothing may be left to go wrong afterwards
        check_values(collection, lookups)
    if raw and needs_mapping(lookups[raw[0]]):
        _map_raw_ids(collection, lookups, raw)
    for feature in renormed:
        (table, _, own, options), bag = lookups[feature], bags[feature]
        renormalise(table, bag.max_norm, bag.norm_type, own, options)
    try:
        if not any(isinstance(bag, QuantizedEmbeddingBag) for bag in bags.values()):
            return pool_many(list(lookups.values()))
        parts = [
            bags[f]._pool(x) if isinstance(bags[f], QuantizedEmbeddingBag) else pool(*x)
            for f, x in lookups.items()
        ]
        return torch.cat(parts, 1)
    except (IndexError, ValueError):
        check_values(collection, lookups)
        raise


_untraced_forward = torch._disable_dynamo(_forward)


def read_features(
    collection: EmbeddingBagCollection, tables: dict[str, Tensor], inputs: Any
) -> dict[str, Lookup]:
    if not isinstance(inputs, Mapping):
        inputs = dict(_split_keyed(inputs))
    lookups, modules = {}, collection._bags()
    for feature, name in collection._features.items():
        try:
            lookups[feature] = _lookup(inputs.get(feature), modules[name], tables[name])
        except (TypeError, ValueError) as error:
            raise _named(error, feature) from None

    sizes = {feature: lookup.bags.size() for feature, lookup in lookups.items()}
    first = next(iter(sizes))
    for feature, size in sizes.items():
        if size != sizes[first]:
            check_values(collection, lookups)  # B offsets in place of B+1 are the likelier slip
            raise ValueError(
                f"feature {feature!r} has {size} bags, but {first!r} has {sizes[first]}"
            )
    return lookups


def _map_raw_ids(
    collection: EmbeddingBagCollection, lookups: dict[str, Lookup], raw: list[str]
) -> None:
    """All of a hashed table's features are one batch to it."""
    users: dict[HashedEmbeddingBag, list[str]] = {}
    for feature in raw:
        users.setdefault(collection._bags()[collection._features[feature]], []).append(feature)
    batches = {bag: listed_ids([lookups[f].bags for f in own]) for bag, own in users.items()}
    for bag, ids in batches.items():
        try:
            bag._check_batch(ids)
        except ValueError as error:
            raise ValueError(f"table {collection._features[users[bag][0]]!r}: {error}") from None
    for bag, own in users.items():
        mapped = bag._map_lookups([lookups[f] for f in own], batches[bag])
        lookups.update(zip(own, mapped, strict=True))


def _shortcut(
    features: dict[str, str], modules: dict[str, Any], tables: dict[str, Tensor], inputs: Any
) -> Tensor | None:
    """As `_functional.shortcut`: the usual batch goes straight to the operator's own checks."""
    if not next(iter(tables.values())).is_cpu:
        return None
    lookups: list[Lookup] = []
    for feature, name in features.items():
        bag, value, offsets, lengths = modules[name], inputs.get(feature), None, None
        if type(value) is _WithLengths:
            ids, lengths, weights = value
        elif isinstance(value, tuple) and 2 <= len(value) <= 3 and type(value[1]) is Tensor:
            ids, offsets, weights = value[0], value[1], value[2] if len(value) == 3 else None
        else:
            return None
        table, padding = tables[name], bag.padding_idx
        if not (
            isinstance(bag, EmbeddingBag)
            and (lookups or is_eager(table, ids, None))
            and is_plain(table, ids, weights)
            and ids.dim() == 1
            and (padding is None or 0 <= padding < len(table))
            and bag.max_norm is None
            and not bag.scale_grad_by_freq
        ):
            return None
        bags = Bags(ids, offsets, lengths, False, NO_PADDING if padding is None else padding)
        lookups.append(Lookup(table, weights, bags, bag._options()))
    try:
        return eager_pool_many(lookups)
    except (LookupError, RuntimeError, TypeError, ValueError):
        return None


def _named(error: Exception, feature: str) -> Exception:
    return type(error)(f"feature {feature!r}: {error}")


def check_values(collection: EmbeddingBagCollection, lookups: dict[str, Lookup]) -> None:
    for feature, (table, _, bags, _) in lookups.items():
        if torch.compiler.is_compiling() or table.device.type == "meta":
            return
        if isinstance(collection._bags()[collection._features[feature]], HashedEmbeddingBag):
            continue  # any id will do, and its bounds were checked as it was read
        try:
            check_bags(bags, table.shape[0], table.shape[1])
        except (IndexError, ValueError) as error:
            raise _named(error, feature) from None


class _WithLengths(NamedTuple):
    ids: Tensor
    lengths: Tensor
    weights: Tensor | None


def _lookup(value: Any, bag: Any, table: Tensor) -> Lookup:
    ids, offsets, lengths, weights = value, None, None, None
    if value is None:
        raise ValueError("it is missing from the input")
    if isinstance(value, _WithLengths):
        ids, lengths, weights = value
    elif isinstance(value, tuple | list):
        if len(value) not in (2, 3):
            raise ValueError("expected (ids, offsets) or (ids, offsets, weights)")
        ids, offsets, weights = value if len(value) == 3 else (*value, None)
    lookup, shape = read_lookup(bag, table, ids, offsets, lengths, weights, False)
    if shape is not None:
        raise ValueError(
            f"ids must be [N] with offsets or [B, L] without, not {list(lookup.bags.ids.shape)}"
        )
    return lookup


def read_lookup(
    bag: Any, table: Tensor, ids: Any, offsets: Any, lengths: Any, weights: Any, open_end: bool
) -> tuple[Lookup, tuple[int, ...] | None]:
    """A call of any kind of table, and the result's shape as `read_bags` gives it."""
    if not isinstance(bag, EmbeddingBag):
        return bag._read(ids, offsets, lengths, weights, open_end)
    options = bag._options()
    check_options(options)
    if bag.max_norm is not None:
        check_renorm(bag.max_norm, bag.norm_type)
    padding = padding_row(bag.padding_idx, table.shape[0])
    bags, weights, shape = read_bags(
        ids, offsets, lengths, weights, open_end, padding, options.mode, table
    )
    return Lookup(table, weights, bags, options), shape


def _split_keyed(keyed: Any) -> Iterator[tuple[str, _WithLengths]]:
    """The features of a KeyedJaggedTensor, as views."""
    if not hasattr(keyed, "length_per_key"):
        raise TypeError(f"expected a dict or a KeyedJaggedTensor, not {type(keyed).__name__}")
    if keyed.variable_stride_per_key():
        raise ValueError("a KeyedJaggedTensor with a batch size for each key is not supported")
    keys, ids, lengths = keyed.keys(), keyed.values(), keyed.lengths()
    counts, weights = keyed.length_per_key(), keyed.weights_or_none()
    if len(set(keys)) != len(keys):
        raise ValueError(f"the KeyedJaggedTensor repeats a key: {keys}")
    if (
        len(lengths) != len(keys) * keyed.stride()
        or min(counts, default=0) < 0
        or sum(counts) != len(ids)
    ):
        raise ValueError(
            f"the KeyedJaggedTensor's {len(lengths)} lengths, which add up to {sum(counts)}, do "
            f"not fit its {len(keys)} keys and {len(ids)} values"
        )
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"the KeyedJaggedTensor has {len(weights)} weights for {len(ids)} values")
    parts = (
        ids.split(counts),
        lengths.view(len(keys), keyed.stride()).unbind(),
        [None] * len(keys) if weights is None else weights.split(counts),
    )
    return zip(keys, map(_WithLengths, *parts), strict=True)
