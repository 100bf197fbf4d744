"""Reads TorchRec's ``KeyedJaggedTensor`` through its methods, without importing TorchRec."""

from typing import Any

from .._core.forms import Call


def split_keyed(keyed: Any) -> dict[str, Call]:
    """Each key's bags, as views."""
    if not hasattr(keyed, "length_per_key"):
        raise TypeError(f"expected a dict or a KeyedJaggedTensor, not {type(keyed).__name__}")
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
    return {key: Call(own, None, sizes, factors, False) for key, own, sizes, factors in parts}
