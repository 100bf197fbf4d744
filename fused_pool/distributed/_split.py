"""Makes one rank's share of a module."""

import copy
import zlib
from typing import Any

import torch
from torch import nn

from .._collection import EmbeddingBagCollection, check_member
from .._extension import use_huge_pages
from .._hashed import HashedEmbeddingBag
from .._id_map import draw_rows
from .._modules import EmbeddingBag
from ._layout import Place, hashed_moves, moved

_DRAWN_AT_ONCE = 1 << 14
_SAMPLED_ROWS = 4096  # to see that the ranks have the same table
_SETTINGS = "mode", "include_last_offset", "padding_idx", "sparse", "admit_after", "init_std"


def tables_of(module: Any) -> dict[str, Any]:
    return module._bags() if isinstance(module, EmbeddingBagCollection) else {"": module}


def describe(module: Any) -> str:
    """What the ranks must agree on. Raises if the module cannot be sharded."""
    lines, owners = [repr(getattr(module, "_features", None))], dict[int, Any]()
    for name, bag in tables_of(module).items():
        check_member(name, bag, (EmbeddingBag, HashedEmbeddingBag))
        if getattr(bag, "scale_grad_by_freq", False):
            raise ValueError("a table with scale_grad_by_freq cannot be sharded")
        if "weight" not in bag._parameters or owners.setdefault(id(bag.weight), bag) is not bag:
            raise ValueError("a table whose weight is parametrized or tied cannot be sharded")
        settings = [getattr(bag, x, None) for x in (*_SETTINGS, "max_norm", "norm_type")]
        lines.append(f"{name} {list(bag.weight.shape)} {bag.weight.dtype} {settings}")
        if not bag.weight.is_meta:
            table = bag.weight.detach()
            sample = table[:: len(table) // _SAMPLED_ROWS + 1].to("cpu", torch.float64).contiguous()
            lines.append(f"values {zlib.crc32(sample.numpy().tobytes()):x}")
    return "; ".join(lines)


def seed_of(bag: Any) -> int:
    if isinstance(bag, HashedEmbeddingBag):
        return bag.seed
    return int(torch.randint(2**62, (), device="cpu")) if bag.weight.is_meta else 0


def split(module: Any, place: Place, seeds: list[int], device: torch.device) -> nn.Module:
    """Tables on the meta device are made on ``device``. ``seeds`` has one for each table."""
    shares: dict[int, Any] = {}
    for bag, seed in zip(tables_of(module).values(), seeds, strict=True):
        if id(bag) not in shares:
            share = _hashed_share if isinstance(bag, HashedEmbeddingBag) else _plain_share
            where = device if bag.weight.is_meta else bag.weight.device
            shares[id(bag)] = share(bag, place, seed, where).train(bag.training)
            shares[id(bag)].weight.requires_grad_(bag.weight.requires_grad)
    if not isinstance(module, EmbeddingBagCollection):
        return shares[id(module)]
    tables = {name: shares[id(bag)] for name, bag in tables_of(module).items()}
    return EmbeddingBagCollection(tables, module._features)


def _plain_share(bag: EmbeddingBag, place: Place, seed: int, device: torch.device) -> nn.Module:
    """It keeps the whole table's ``num_embeddings`` and ``padding_idx``, and is never called."""
    whole = bag.weight.detach()
    weight = whole.new_empty((place.share(len(whole)), whole.shape[1]), device=device)
    use_huge_pages(weight)
    if not whole.is_meta:
        weight.copy_(whole[place.rank :: place.world])
    else:
        # By row number: the ranks' generators may all have the same seed.
        for start in range(0, len(weight), _DRAWN_AT_ONCE):
            rows = torch.arange(start, min(start + _DRAWN_AT_ONCE, len(weight)), device="cpu")
            draw_rows(weight, rows, rows * place.world + place.rank, seed, 1.0)
        if bag.padding_idx is not None and bag.padding_idx % place.world == place.rank:
            weight[bag.padding_idx // place.world] = 0
    share = copy.copy(bag)
    nn.Module.__init__(share)
    share.weight, share.num_embeddings = nn.Parameter(weight), len(whole)
    share._prepare_table()
    return share


def _hashed_share(
    bag: HashedEmbeddingBag, place: Place, seed: int, device: torch.device
) -> nn.Module:
    capacity, options = -(-bag.capacity // place.world), {x: getattr(bag, x) for x in _SETTINGS}
    share = HashedEmbeddingBag(
        capacity, bag.embedding_dim, **options, seed=seed, device=device, dtype=bag.weight.dtype
    )
    if bag._id_map is not None:
        whole = {name: x.detach() for name, x in bag.state_dict(keep_vars=True).items()}
        moves, state = hashed_moves(lambda _: whole, 1, place, capacity)
        state["weight"] = moved(lambda _: whole["weight"], moves, capacity)
        share.load_state_dict(state)
        share.seed = seed
    return share
