"""The operator under autograd, torch.func, torch.compile and torch.export."""

import io

import pytest
import torch
import torch._functorch.config
from devices import HAS_GPU
from helpers import MODES, T, random_bags
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_pool as fp

IDS, OFFSETS, PADDING = T([0, 2, 2, 4, 1, 3, 0]), T([0, 3, 3, 7]), 4


def ours(mode, **options):
    def pool(table, weights, ids=IDS, offsets=OFFSETS):
        weights = None if mode == "max" else weights
        return fp.embedding_seq_pool(
            ids,
            table,
            offsets,
            mode=mode,
            padding_idx=PADDING,
            per_sample_weights=weights,
            **options,
        )

    return pool


def plain(mode):
    """The same function in ordinary operations, which torch can transform by itself."""

    def pool(table, weights, ids=IDS, offsets=OFFSETS):
        rows = []
        for start, end in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
            live = [i for i in range(start, end) if ids[i] != PADDING]
            x, w = table[ids[live]], weights[live, None]
            if not live:
                rows.append(table[0] * 0)
            elif mode == "max":
                rows.append(x.max(0).values)
            else:
                divisor = {"sum": 1, "mean": w.sum(), "sqrtn": w.square().sum().sqrt()}[mode]
                rows.append((w * x).sum(0) / divisor)
        return torch.stack(rows)

    return pool


def inputs(requires_grad=False, count=7):
    table, weights = torch.randn(5, 3).double(), torch.rand(count).double() + 0.5
    return table.requires_grad_(requires_grad), weights.requires_grad_(requires_grad)


def loss(pool):
    return lambda table, weights: pool(table, weights).sin().sum()


def directional(f):
    return lambda table, weights: func.jvp(f, (table, weights), (table.cos(), weights.cos()))[1]


def stacked(table, weights):
    return torch.stack([table, table.cos()]), torch.stack([weights, weights.sqrt()])


TRANSFORMS = {
    "grad": lambda f: func.grad(loss(f), (0, 1)),
    "grad of the table": lambda f: func.grad(loss(f)),
    "jvp": directional,
    "jvp of jvp": lambda f: directional(directional(f)),
    "jacrev": lambda f: func.jacrev(f, (0, 1)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1)),
    "hessian": lambda f: func.hessian(loss(f), (0, 1)),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(loss(f), 1), (0, 1)),
    "mixed second": lambda f: func.jacrev(func.grad(loss(f), 0), 1),
    "vjp": lambda f: lambda *x: func.vjp(f, *x)[1](torch.ones(3, 3).double()),
    "vmap": lambda f: lambda *x: func.vmap(f)(*stacked(*x)),
    "vmap of grad": lambda f: lambda *x: func.vmap(func.grad(loss(f), (0, 1)))(*stacked(*x)),
    "functionalize": func.functionalize,
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide a change in the Python that it was traced from.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck(backend, mode):
    if (backend, mode) == ("mkl", "max"):
        with pytest.raises(ValueError, match="max"):
            ours(mode, backend=backend)(*inputs())
        return
    pool, (table, weights) = ours(mode, backend=backend), inputs(True)
    # In Triton's interpreter, random projections stand in for whole Jacobians, which take minutes.
    how = {"fast_mode": backend == "triton" and not HAS_GPU}
    for arguments in [(table, weights), (table, weights.detach())]:
        assert gradcheck(pool, arguments, check_forward_ad=True, check_batched_grad=True, **how)
        assert gradgradcheck(pool, arguments, check_fwd_over_rev=True, **how)


@pytest.mark.parametrize("sparse", [False, True])
def test_double_backward_with_frequency_scaling(sparse):
    table, upstream = inputs(True)[0], torch.randn(3, 3).double().requires_grad_()

    def gradient(upstream):
        out = fp.embedding_bag(IDS, table, OFFSETS[:-1], scale_grad_by_freq=True, sparse=sparse)
        return torch.autograd.grad(out, table, upstream, create_graph=True)[0].to_dense()

    assert gradcheck(gradient, upstream)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_func(name, mode):
    x = inputs()
    assert_close(TRANSFORMS[name](ours(mode))(*x), TRANSFORMS[name](plain(mode))(*x))


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap of grad"])
def test_compiled_func(name, mode):
    x = inputs()
    compiled = torch.compile(TRANSFORMS[name](ours(mode)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*x), TRANSFORMS[name](plain(mode))(*x))


def test_per_sample_gradients():
    table, ids = torch.randn(5, 3), T([[0, 1], [2, 2]])
    one = func.grad(lambda table, ids: fp.embedding_seq_pool(ids[None], table).sum())
    assert func.vmap(one, (None, 0))(table, ids)[..., 0].tolist() == [
        [1, 1, 0, 0, 0],
        [0, 0, 2, 0, 0],
    ]


def test_forward_ad_without_grad_mode():
    table, weights = inputs()
    with torch.no_grad(), forward_ad.dual_level():
        out = ours("mean")(forward_ad.make_dual(table, table.cos()), weights)
        assert_close(forward_ad.unpack_dual(out).tangent, plain("mean")(table.cos(), weights))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "bags",
    [
        (IDS, OFFSETS, None, False, PADDING),
        (IDS.int(), OFFSETS[:-1], None, True, -1),
        (IDS[:6].view(3, 2), None, T([2, 0, 1]), False, -1),
    ],
)
def test_opcheck(mode, bags):
    ops, tail = torch.ops.fused_pool, (*bags, mode, False, False, None)
    table, weights = inputs(True)
    weights = None if mode == "max" else torch.rand(bags[0].shape).double().requires_grad_()
    grad = torch.randn(3, 3).double().requires_grad_()
    winners = ops.pool(table, weights, *tail)[1] if mode == "max" else None
    torch.library.opcheck(ops.pool.default, (table, weights, *tail))
    torch.library.opcheck(ops.accumulate.default, (grad, weights, winners, 5, torch.float64, *tail))
    if mode == "sum":
        torch.library.opcheck(ops.dots.default, (grad, table, *tail))
        torch.library.opcheck(ops.renorm_.default, (table.detach(), 1.0, 2.0, *tail))


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_compile_with_a_changing_number_of_ids(mode):
    compiled = torch.compile(ours(mode), fullgraph=True)
    for step, lengths in enumerate([[2, 3], [4, 0, 5], [1, 9, 2, 7], [30, 2]]):
        ids, offsets = random_bags(lengths, 5)
        x = inputs(True, len(ids))
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            out = compiled(*x, ids, offsets)
        expected = plain(mode)(*x, ids, offsets)
        assert_close(out, expected)
        grads = [torch.autograd.grad(y.sin().sum(), x, allow_unused=True) for y in (out, expected)]
        assert_close(*grads)
    ids[3] = 5
    with pytest.raises(IndexError, match=r"ids\[3\] = 5"):
        compiled(*x, ids, offsets)


@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (T([[[0, 1], [2, 3]]]), {}),
        (T([[0, 9], [2, 3]]), {"lengths": T([1, 2])}),
        (T([[[0], [1]], [[2], [3]]]), {"offsets": T([0, 2])}),
        (IDS.numpy(), {"lengths": T([3, 4]).numpy()}),
        (torch.nested.nested_tensor_from_jagged(IDS, OFFSETS), {}),
    ],
)
def test_compile_every_dense_form(ids, options):
    def pool(ids, table):
        return fp.embedding_seq_pool(ids, table, **options)

    table = inputs(True)[0]
    assert_close(
        torch.compile(pool, backend="aot_eager", fullgraph=True)(ids, table), pool(ids, table)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_compiled_sparse_model(dtype):
    bag = fp.EmbeddingBag(5, 3, mode="sum", sparse=True, include_last_offset=True, dtype=dtype)
    torch.compile(lambda ids: bag(ids, OFFSETS).float().mul(2).sum())(IDS).backward()
    assert (bag.weight.grad.is_sparse, bag.weight.grad.dtype) == (True, torch.float32)
    assert bag.weight.grad.to_dense()[:, 0].tolist() == [4, 2, 4, 2, 2]
    bag.zero_grad()  # torch cannot trace a parameter whose gradient has another dtype
    with torch.no_grad():
        assert_close(torch.compile(bag, fullgraph=True)(IDS, OFFSETS), bag(IDS, OFFSETS))


def test_compiled_max_norm():
    theirs = torch.nn.EmbeddingBag(6, 3, max_norm=0.5)
    bag = fp.EmbeddingBag.from_pretrained(theirs.weight.detach().clone(), False, max_norm=0.5)
    outs = [m(IDS, OFFSETS) for m in (torch.compile(bag, fullgraph=True), theirs)]
    assert_close(*outs)
    sum(outs).sum().backward()
    assert_close((bag.weight, bag.weight.grad), (theirs.weight, theirs.weight.grad))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_exported_model_runs_and_trains(sparse, strict):
    bag = fp.EmbeddingBag(
        5, 3, sparse=sparse, padding_idx=PADDING, include_last_offset=True
    ).double()
    count, bounds = torch.export.Dim("count"), torch.export.Dim("bounds", min=3)
    program = torch.export.export(
        bag,
        (IDS, OFFSETS, inputs()[1]),
        dynamic_shapes=({0: count}, {0: bounds}, {0: count}),
        strict=strict,
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    model = torch.export.load(file).module()

    ids, offsets = random_bags([4, 0, 6, 2, 1], 5)
    weights = inputs(True, len(ids))[1]
    out, expected = model(ids, offsets, weights), plain("mean")(bag.weight, weights, ids, offsets)
    assert_close(out, expected)
    of_table, of_weights = torch.autograd.grad(out.sin().sum(), (model.weight, weights))
    assert of_table.is_sparse == sparse
    wanted = torch.autograd.grad(expected.sin().sum(), (bag.weight, weights))
    assert_close((of_table.to_dense(), of_weights), wanted)


def test_autocast_leaves_the_table_alone(full_backend):
    table, weights = torch.randn(5, 3, requires_grad=True), torch.rand(7, requires_grad=True)
    pool = ours("mean", backend=full_backend)
    with torch.autocast("cpu", torch.bfloat16):
        out = pool(table, weights.bfloat16())
    assert torch.equal(out, pool(table, weights.bfloat16()))
    out.sum().backward()
    assert out.dtype == table.grad.dtype == torch.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    table, weights = inputs(True)
    checkpoint(
        ours("sum", sparse=True), table, weights.detach(), use_reentrant=reentrant
    ).sum().backward()
    assert_close(table.grad.to_dense(), func.grad(lambda t: plain("sum")(t, weights).sum())(table))


def test_inference_mode():
    x = inputs(True)
    with torch.inference_mode():
        assert_close(ours("mean")(*x, IDS.clone()), plain("mean")(*x))


def test_result_can_be_changed_in_place():
    table, weights = inputs(True)
    ours("sum")(table, weights.detach()).relu_().sum().backward()
    assert_close(table.grad, func.grad(lambda t: plain("sum")(t, weights).relu().sum())(table))
