"""A quantised table's `weight` gives the floats that its bytes stand for, or an error."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import T, dequantised
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._core.packed import Packed
from fused_pool._pool import scores
from fused_pool._tables import quantized_weight

ROWS, DIM = 70, 6
IDS, X = T([[3, 0], [69, 3]]), torch.arange(-12.0, 12).view(4, DIM) / 8
both_widths = pytest.mark.parametrize("bits", [8, 4])


def quantised(bits=8, rows=ROWS, dim=DIM, **options):
    return fp.quantize(nn.Embedding(rows, dim, **options), bits, embeddings=True)


LIGHT = {
    "ids": lambda w: w[IDS],
    "one id": lambda w: w[T(5)],
    "negative ids": lambda w: w[-IDS.int() - 1],
    "a list": lambda w: w[[1, 2]],
    "an array": lambda w: w[IDS.numpy()],
    "no ids": lambda w: w[IDS[:0]],
    "a row": lambda w: w[-2] + 1,
    "columns of ids": lambda w: w[IDS, 1:3],
    "one element": lambda w: w[2, 3],
    "a slice": lambda w: w[2:9:3, :] * 2,
    "index_select": lambda w: torch.index_select(w, 0, IDS[0]),
    "embedding": lambda w: F.embedding(IDS, w, padding_idx=3),
    "embedding with max_norm": lambda w: F.embedding(IDS, w, max_norm=0.5),
    "embedding_bag": lambda w: F.embedding_bag(IDS, w, padding_idx=3),
    "x @ w.T": lambda w: X @ w.T,
    "one query": lambda w: X[0] @ w.t(),
    "a batch of sequences": lambda w: X.view(2, 2, DIM).transpose(0, 1) @ w.mT,
    "no queries": lambda w: X[:0] @ w.T,
    "matmul": lambda w: torch.matmul(X, w.transpose(0, 1)),
    "mm": lambda w: torch.mm(X, w.data.permute(1, 0)),
    "without the padding row": lambda w: X @ w[1:].detach().T,
    "w @ x.T": lambda w: w @ X.T,
    "w @ x": lambda w: w.matmul(X.view(2, DIM, 2)),
    "mv": lambda w: torch.mv(w, X[1]),
    "similar items": lambda w: w @ w[3],
    "linear": lambda w: F.linear(X, w.float().to("cpu"), torch.arange(ROWS) / 9),
    "addmm": lambda w: torch.addmm(torch.ones(ROWS), X, w.T),
    "facts": lambda w: T([*w.shape, len(w), w.size(1), w.T.stride(0), w.numel(), w.requires_grad]),
    "new_zeros": lambda w: w.new_zeros(2),
}
WHOLE = {
    "views": lambda w: w[:, 1:].unsqueeze(0).expand(2, -1, -1).reshape(2, -1) + 0,
    "a changed copy": lambda w: w.T.contiguous().add_(1),
    "norm": lambda w: w.norm(dim=1),
    "normalize": lambda w: F.normalize(w) @ X.T,
    "cat": lambda w: torch.cat([w, w.T.T]),
    "einsum": lambda w: torch.einsum("bd,nd->bn", X, w),
    "x @ w": lambda w: torch.ones(2, ROWS) @ w,
    "a mask": lambda w: w[torch.arange(ROWS) % 2 == 0],
    "a flag": lambda w: w[IDS, True],
    "pairs": lambda w: w[IDS, IDS % DIM],
    "a scaled addmm": lambda w: torch.addmm(torch.ones(ROWS), X, w.T, beta=2),
    "numpy": lambda w: T(w.detach().cpu().numpy()),
    "asarray": lambda w: T(np.asarray(w)),
    "tolist": lambda w: T(w.tolist()),
    "iteration": lambda w: torch.stack(list(w)),
    "copy_": lambda w: torch.empty(ROWS, DIM).copy_(w),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "double": lambda w: w.double().float(),
    "our function": lambda w: fp.embedding_bag(IDS, w),
    "vmap": lambda w: torch.vmap(lambda x, ids: w[ids] @ x + (x @ w.T).sum())(X[:2], IDS),
    "grad": lambda w: torch.func.grad(lambda x: F.linear(x, w).square().sum())(X),
}


@both_widths
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", LIGHT | WHOLE)
def test_every_use_gets_the_floats(use, mode, bits, monkeypatch):
    table, sizes, read = quantised(bits), [], quantized_weight.dequantised
    floats = dequantised(table).float()

    def spy(*arguments, **options):
        sizes.append((rows := read(*arguments, **options)).numel())
        return rows

    monkeypatch.setattr(quantized_weight, "dequantised", spy)
    with mode():
        result, expected = map((LIGHT | WHOLE)[use], (table.weight, floats))
    assert_close(result, expected, rtol=1e-5, atol=1e-4)
    assert use in WHOLE or sum(sizes) < ROWS * DIM / 4


@both_widths
def test_scores_at_every_size_are_exact(isa, bits):
    sizes = [(67, dim, 9) for dim in (*range(1, 35), 63, 64, 65, 127, 128, 129, 300)]
    sizes += [(rows, 64, n) for rows in (1, 15, 64, 129, 20_000) for n in (1, 2, 6, 15)]
    for rows, dim, count in sizes:
        floats = torch.randint(2**bits, (rows, dim)).float() - 3
        floats[:, 0], floats[:, -1] = -3, 2**bits - 4
        floats *= 2.0 ** (torch.arange(rows)[:, None] % 3)  # scales that lose nothing
        table = fp.QuantizedEmbedding.from_float(nn.Embedding.from_pretrained(floats), bits)
        x = torch.randint(-4, 5, (count, dim)).float()
        assert torch.equal(x @ table.weight.T, x @ floats.T), (rows, dim, count)
        assert torch.equal(x @ table.weight[::2].T, x @ floats[::2].T), (rows, dim, count)


@both_widths
def test_blocks_and_the_gradient_of_the_queries(bits, device, monkeypatch):
    monkeypatch.setattr(scores, "_BLOCK", 16 * DIM)
    floats = dequantised(table := quantised(bits)).float().to(device)
    table, x = table.to(device), X.to(device, copy=True).requires_grad_()
    assert_close(scores.by_blocks(x.detach(), Packed(table.packed, bits, DIM)), x @ floats.T)
    ours, theirs = ((x @ w.T).logsumexp(1).sum() for w in (table.weight, floats))
    assert_close(*(torch.autograd.grad(loss, x) for loss in (ours, theirs)))
    assert_close(table.weight[IDS], floats[IDS])
    out = F.linear(x, table.weight)
    out[:, 0] = -torch.inf  # as rankers mask the padding item
    table.packed.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_dtypes_follow_torch():
    table = quantised(dtype=torch.bfloat16)
    floats = dequantised(table).float()
    assert table.weight.dtype is table.weight[IDS].dtype is torch.bfloat16
    assert_close(X.bfloat16() @ table.weight.T, (X @ floats.T).bfloat16())
    with pytest.raises(RuntimeError, match="dtype"):
        X @ table.weight.T
    with torch.autocast("cpu"):
        out = X @ table.float().weight.T
    assert_close(out, (X @ floats.T).bfloat16())


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.weight.zero_(),
        lambda table: table.weight.data.mul_(2),
        lambda table: table.weight.data[3].fill_(0),
        lambda table: table.weight[T(3)].zero_(),
        lambda table: table.weight[:3].T.copy_(torch.ones(())),
        lambda table: table.weight.__setitem__(IDS, 0),
        lambda table: table.weight.__setitem__((3, 1), 0),
        lambda table: table.weight[:, :2].zero_(),
        lambda table: table.weight.view(-1).zero_(),
        lambda table: nn.init.normal_(table.weight),
        lambda table: torch.add(torch.ones(ROWS, DIM), 1, out=table.weight),
        lambda table: F.relu(table.weight, inplace=True),
        lambda table: setattr(table.weight, "data", torch.ones(ROWS, DIM)),
        lambda table: setattr(table.weight, "requires_grad", True),
        lambda table: table.weight.requires_grad_(),
        lambda table: setattr(table, "weight", torch.ones(ROWS, DIM)),
        lambda table: setattr(table, "weight", nn.Parameter(torch.ones(ROWS, DIM))),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_raises(write, mode):
    before = (table := quantised()).packed.clone()
    with mode(), pytest.raises((RuntimeError, TypeError), match="can only be read"):
        write(table)
    assert torch.equal(table.packed, before)


def test_bad_uses_raise_as_for_a_float_table():
    weight = quantised().weight
    for index in ROWS, T([ROWS]), T([-ROWS - 1]), (0, 0, 0):
        with pytest.raises(IndexError):
            weight[index]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        X[:, 1:] @ weight.T
    with pytest.raises(TypeError, match=r"table\.packed"):
        fp.QuantizedEmbedding(weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[:] = 0


def test_only_a_weight_of_the_same_format_can_be_assigned():
    table, other = quantised(), quantised()
    for bad in quantised(4, dim=2 * DIM + 8).weight, other.weight[:9]:
        with pytest.raises(ValueError, match="shape and bits"):
            table.weight = bad
    table.weight = other.weight
    assert table.packed is other.packed


@pytest.mark.parametrize(("value", "stored"), [(3.0, 3), (torch.nan, 0)])
def test_a_bags_padding_row_is_kept_if_it_can_be(value, stored):
    bag = nn.EmbeddingBag.from_pretrained(T([[value], [1.0]]), padding_idx=0)
    assert fp.quantize(bag).weight.tolist() == [[stored], [1]]


def test_a_hashed_table_ranks_by_its_own_ids():
    table = fp.HashedEmbedding(6, 3)
    table.assign([900, 5, 77], torch.eye(3))
    table = fp.quantize(table, embeddings=True)
    best = (torch.eye(3) @ table.weight[: len(table)].T).argmax(1)
    assert table.ids[best].tolist() == [900, 5, 77] and not table.packed[3:].any()


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ROWS, DIM)

    def forward(self, ids):
        weight = self.items.weight
        users = (self.items(ids) + weight[ids]).sum(1).to(weight.device) / weight.size(1)
        return users @ weight.T


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    assert {k: x.dtype for k, x in program.state_dict.items()} == {
        "items.weight": torch.uint8,
        "items.format": torch.int64,
    }
    return torch.export.load(io.BytesIO(file.getvalue())).module()


TOOLS = {
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
    "fullgraph": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model: saved_and_loaded(torch.export.export(model, (IDS,))),
    "strict": lambda model: saved_and_loaded(torch.export.export(model, (IDS,), strict=True)),
    "fx": torch.fx.symbolic_trace,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "functional_call": lambda model: (
        lambda ids: torch.func.functional_call(model, copy.deepcopy(model.state_dict()), ids)
    ),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_model_that_reads_its_weight_survives_tools(tool):
    torch.compiler.reset()
    twin = copy.deepcopy(model := Ranker())
    packed = fp.quantize(model, embeddings=True).items.packed
    twin.items.weight.data = dequantised(model.items).float()
    assert_close(TOOLS[tool](model)(IDS.flip(0)), twin(IDS.flip(0)))
    assert dict(model.named_buffers())["items.weight"] is packed
    assert_close(model(IDS), twin(IDS))


@pytest.mark.parametrize("change", [fp.quantize, fp.convert])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_torchs_attributes_stay(change, kind):
    table = kind(9, 4, padding_idx=2, max_norm=0.5, norm_type=1.0, sparse=True)
    theirs = {k: x for k, x in vars(table).items() if not k.startswith("_")}
    assert {*kind.__constants__} <= {*theirs}
    new = pickle.loads(pickle.dumps(change(table, embeddings=True)))
    assert {name: getattr(new, name) for name in theirs} == theirs
