"""Reads TorchRec's ``KeyedJaggedTensor`` through its methods, without importing TorchRec."""

from typing import Any

import torch
from torch import Tensor

from .._core.bags import Bags
from .._core.checks import check_bounds, check_count
from .._core.forms import Call


def split_keyed(keyed: Any) -> dict[str, Call]:
    """Each key's bags, as views unless the batch has been deduplicated."""
    if not hasattr(keyed, "length_per_key"):
        raise TypeError(
            f"expected a dict, a data frame or a KeyedJaggedTensor, not {type(keyed).__name__}"
        )
    if keyed.variable_stride_per_key():
        raise ValueError("a KeyedJaggedTensor with a batch size for each key is not supported")
    keys, ids, lengths = keyed.keys(), keyed.values(), keyed.lengths()
    counts, weights = keyed.length_per_key(), keyed.weights_or_none()
    if len(set(keys)) != len(keys):
        raise ValueError(f"the KeyedJaggedTensor repeats a key: {keys}")
    shape = len(keys), keyed.stride()
    if len(lengths) != shape[0] * shape[1] or min(counts, default=0) < 0 or sum(counts) != len(ids):
        raise ValueError(
            f"the KeyedJaggedTensor's {len(lengths)} lengths, which add up to {sum(counts)}, do "
            f"not fit its {len(keys)} keys and {len(ids)} values"
        )
    if weights is not None and weights.shape != ids.shape:
        raise ValueError(f"the KeyedJaggedTensor has {len(weights)} weights for {len(ids)} values")
    weights = [None] * len(keys) if weights is None else weights.split(counts)
    parts = zip(keys, ids.split(counts), lengths.view(shape).unbind(), weights, strict=True)
    calls = {key: Call(own, None, sizes, factors, False) for key, own, sizes, factors in parts}
    if (inverse := getattr(keyed, "inverse_indices_or_none", lambda: None)()) is None:
        return calls
    samples = dict(zip(*inverse, strict=True))
    if not samples:
        return calls
    # As in TorchRec, a key may name its table after an "@". One without indices is not a feature.
    known = {key: samples.get(key, samples.get(key.partition("@")[0])) for key in keys}
    return {key: _repeated(key, calls[key], x) for key, x in known.items() if x is not None}


def _repeated(key: str, call: Call, bag_of_sample: Tensor) -> Call:
    """A bag for each sample, from the distinct bags."""
    ids, _, lengths, weights, _ = call
    check_bounds(Bags(ids, None, lengths, False, -1), 0, 1)
    if ((bag_of_sample < 0) | (bag_of_sample >= len(lengths))).any():
        raise ValueError(f"the inverse_indices of {key!r} lie outside its {len(lengths)} bags")
    sizes, ends = lengths[bag_of_sample].long(), lengths.cumsum(0)[bag_of_sample]
    check_count(total := int(sizes.sum()), "ids in one call")
    places = (ends - sizes.cumsum(0)).repeat_interleave(sizes, output_size=total)
    places += torch.arange(total, device=places.device)
    return Call(ids[places], None, sizes, None if weights is None else weights[places], False)
