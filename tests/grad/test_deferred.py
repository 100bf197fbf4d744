"""Whatever reads or changes a deferred gradient meets the true one."""

import copy
import io
import operator
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import T, column, powers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fused_pool as fp
from fused_pool._grad import pending
from fused_pool._grad.deferred import unmultiplied

LAYOUTS = pytest.mark.parametrize("sparse", [False, True])
IDS, UPSTREAM = T([[0, 2, 2], [3, 2, 0]]), T([[1.0, 2.0], [4.0, -8.0]])
GRADIENT = T([[5.0, -6.0], [0.0, 0.0], [6.0, -4.0], [4.0, -8.0], [0.0, 0.0]])


def after_backward(sparse, defer=True):
    bag = fp.EmbeddingBag.from_pretrained(torch.ones(5, 2), False, mode="sum", sparse=sparse)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, defer=defer)
    bag(IDS).backward(UPSTREAM)
    assert bool(unmultiplied(bag.weight.grad)) is defer
    return bag, optimizer


def saved_and_loaded(grad):
    torch.save(grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def counting_flops(grad):
    with FlopCounterMode(display=False):
        return grad * 1


READERS = {
    "to_dense": lambda g: g.to_dense(),
    "attributes": lambda g: (g.shape, g.dtype, g.device, g.is_sparse, g.layout, g.requires_grad),
    "norm": lambda g: g.norm(),
    "foreach": lambda g: torch._foreach_mul([g], 2),
    "keyword": lambda g: torch.add(torch.ones(5, 2), other=g),
    "stack": lambda g: torch.stack([g, g]),
    "detach": lambda g: g.detach(),
    "data": lambda g: g.data,
    "repr": repr,
    "deepcopy": copy.deepcopy,
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "save": saved_and_loaded,
    "traced": lambda g: make_fx(lambda x: x + g)(torch.ones(5, 2))(torch.zeros(5, 2)),
    "flop counter": counting_flops,
    "inference mode": torch.inference_mode()(lambda g: g * 1),
    "tolist": lambda g: g.tolist(),
    "numpy": lambda g: g.numpy(),
    "dlpack": torch.from_dlpack,
    "row": lambda g: g[2],
    "storage": lambda g: g.untyped_storage().tolist(),
    "indices": lambda g: g._indices(),
    "values": lambda g: g.coalesce().values(),
}


@LAYOUTS
@pytest.mark.parametrize("reader", READERS)
def test_readers(reader, sparse):
    def read(defer):
        bag, optimizer = after_backward(sparse, defer)
        try:
            seen = READERS[reader](bag.weight.grad)
        except (RuntimeError, TypeError, BufferError) as error:  # it needs the other layout
            seen = type(error)
        bag(IDS).backward(UPSTREAM)
        optimizer.step()
        assert torch.equal(bag.weight, 1 - 2 * GRADIENT)
        return repr(seen)

    assert read(True) == read(False)


def set_data(bag):
    bag.weight.grad.data = bag.weight.grad * 3


def scale_by_two(bag):
    scaler = torch.amp.GradScaler("cpu", init_scale=0.5)
    scaler.scale(T(1.0))
    scaler.unscale_(torch.optim.SGD(bag.parameters()))


# Each leaves this multiple of the gradient.
WRITERS = {
    "mul_": (3, lambda bag: bag.weight.grad.mul_(3)),
    "*=": (3, lambda bag: setattr(bag.weight, "grad", operator.imul(bag.weight.grad, 3))),
    "set data": (3, set_data),
    "foreach": (0.5, lambda bag: torch._foreach_div_([bag.weight.grad], 2)),
    "add itself": (2, lambda bag: bag.weight.grad.add_(bag.weight.grad)),
    "copy_": (3, lambda bag: bag.weight.grad.copy_(bag.weight.grad * 3)),
    "zero_": (0, lambda bag: bag.weight.grad.zero_()),
    "zero_grad": (0, lambda bag: bag.zero_grad(set_to_none=False)),
    "GradScaler": (2, scale_by_two),
    "double": (1, lambda bag: bag.double()),
}


@LAYOUTS
@pytest.mark.parametrize("writer", WRITERS)
def test_writers(writer, sparse):
    (bag, optimizer), (factor, write) = after_backward(sparse), WRITERS[writer]
    write(bag)
    assert bag.weight.grad.dtype is bag.weight.dtype
    bag(IDS).backward(UPSTREAM.to(bag.weight.dtype))
    optimizer.step()
    assert torch.equal(bag.weight.float(), 1 - (factor + 1) * GRADIENT)
    assert torch.equal(bag.weight.grad.to_dense().float(), (factor + 1) * GRADIENT)


@LAYOUTS
def test_another_optimizer_and_a_second_step(sparse):
    bag, optimizer = after_backward(sparse)
    for each in (optimizer, optimizer, fp.optim.SGD(bag.parameters(), 1)):
        each.step()
    assert torch.equal(bag.weight, 1 - 3 * GRADIENT)
    bag, _ = after_backward(sparse)
    torch.optim.SGD(bag.parameters(), 1).step()
    assert torch.equal(bag.weight, 1 - GRADIENT)


@LAYOUTS
@pytest.mark.parametrize("name", ["clip_grad_norm_", "clip_grad_value_"])
def test_our_clipping_writes_no_table(name, sparse):
    (bag, optimizer), expected = after_backward(sparse), torch.zeros(5, 2)
    expected.grad = GRADIENT.clone()
    assert_close(getattr(fp.optim, name)(bag.parameters(), 5), getattr(nn.utils, name)(expected, 5))
    assert unmultiplied(bag.weight.grad)
    optimizer.step()
    assert_close(bag.weight.detach(), 1 - expected.grad)


def test_clipping_by_nan_reaches_every_row_of_a_dense_gradient():
    bag, _ = after_backward(False)
    bag(IDS).backward(UPSTREAM * torch.nan)
    fp.optim.clip_grad_norm_(bag.parameters(), 1)
    assert bag.weight.grad.isnan().all()


def test_its_memory_is_refused_where_no_subclass_is_asked():
    bag, _ = after_backward(False)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(bag.weight.grad)
    other = torch.zeros(5, 2)
    other.data = bag.weight.grad
    with pytest.raises(NotImplementedError):
        other * 2
    other.data = bag.weight.grad.detach()
    assert torch.equal(other, GRADIENT)


def test_a_graph_notices_that_it_has_grown():
    bag, _ = after_backward(False)
    product = (bag.weight.grad * powers()[0]).sum()
    bag(IDS).backward(UPSTREAM)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@LAYOUTS
def test_the_caller_may_reuse_what_it_passed(sparse):
    bag, optimizer = after_backward(sparse)
    ids, offsets, weights, upstream = IDS.flatten(), T([0, 3]), torch.ones(6), UPSTREAM.clone()
    bag(ids := ids.clone(), offsets, weights).backward(upstream)
    for x in (ids, offsets, weights, upstream):
        x.fill_(1)
    optimizer.step()
    assert torch.equal(bag.weight, 1 - 2 * GRADIENT)


def test_it_ends_with_the_optimizer_and_keeps_nothing_alive():
    bag, optimizer = after_backward(True)
    optimizer.zero_grad()
    del optimizer
    bag(IDS).backward(UPSTREAM)
    assert type(bag.weight.grad) is torch.Tensor
    weight = weakref.ref(after_backward(True)[0].weight)
    assert weight() is None


@pytest.mark.parametrize(("limit", "value"), [("_MOST_PARTS", 5), ("_SPARE_BYTES", 100)])
def test_parts_are_summed_early_to_bound_their_memory(monkeypatch, limit, value):
    monkeypatch.setattr(pending, limit, value)
    bag, optimizer = after_backward(True)
    for _ in range(49):
        bag(IDS).backward(UPSTREAM)
        assert len(getattr(unmultiplied(bag.weight.grad).value, "parts", ())) <= 6
    optimizer.step()
    assert torch.equal(bag.weight, 1 - 50 * GRADIENT)


@pytest.mark.parametrize("around", [torch.inference_mode, lambda: FlopCounterMode(display=False)])
def test_a_copy_keeps_its_value_as_more_is_added(parts, around):
    bag, _optimizer = after_backward(True)
    out = bag(IDS)
    with around():
        out.backward(UPSTREAM)
    bag(IDS).backward(UPSTREAM)
    twin = torch.ops.aten.detach.default(bag.weight.grad)
    for _ in range(3):
        bag(IDS).backward(UPSTREAM)
    assert torch.equal(twin.to_dense(), 3 * GRADIENT)
    assert torch.equal(bag.weight.grad.to_dense(), 6 * GRADIENT)


@LAYOUTS
def test_reading_while_other_threads_add_loses_nothing(parts, sparse):
    for _ in range(10):
        bag, _optimizer = after_backward(sparse)
        grad = bag.weight.grad

        def work(i, bag=bag, grad=grad):
            return grad.detach() if i == 9 else bag(IDS).backward(UPSTREAM)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(20)))
        assert torch.equal(bag.weight.grad.to_dense(), 20 * GRADIENT)


@LAYOUTS
@pytest.mark.parametrize("before_backward", [False, True])
def test_an_evicted_ids_gradient_does_not_reach_the_next(sparse, before_backward):
    table = fp.HashedEmbeddingBag(2, 1, mode="sum", init_std=0, sparse=sparse)
    optimizer = fp.optim.SGD(table.parameters(), lr=1, defer=True)
    table(T([[10], [20]])).backward(T([[1.0], [2.0]]))
    late = table(T([[10], [20]]))
    if not before_backward:
        late.backward(T([[4.0], [8.0]]))
    table(T([[20], [30]])).backward(T([[16.0], [32.0]]))
    assert unmultiplied(table.weight.grad)
    if before_backward:
        late.backward(T([[4.0], [8.0]]))
    optimizer.step()
    assert column(table.eval()(T([[20], [30]]))) == [-26, -32]


def test_a_sparse_gradient_turns_dense_in_place():
    bag, _optimizer = after_backward(True)
    alias = bag.weight.grad
    bag.weight.sum().backward()
    assert alias is bag.weight.grad and torch.equal(alias, GRADIENT + 1)


@pytest.mark.parametrize("foreach", [False, True])
def test_zeroing_keeps_it_deferred(foreach):
    bag, _ = after_backward(False)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, foreach=foreach, defer=True)
    optimizer.zero_grad(set_to_none=False)
    bag(IDS).backward(UPSTREAM)
    assert unmultiplied(bag.weight.grad)
    assert torch.equal(bag.weight.grad, GRADIENT)


def test_a_float16_gradient_overflows_as_it_does_without():
    bag = fp.EmbeddingBag(1, 1, mode="sum", dtype=torch.float16)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1e-6, defer=True)
    bag(T([[0, 0]])).backward(T([[60_000.0]]).half())
    optimizer.step()
    assert column(bag.weight) == [-torch.inf]


@LAYOUTS
@pytest.mark.parametrize("clips", [False, True])
def test_a_table_that_has_changed_its_shape_is_refused(sparse, clips):
    bag, optimizer = after_backward(sparse)
    if clips:
        fp.optim.clip_grad_norm_(bag.parameters(), 1)
    bag.weight.data = torch.ones(8, 2)
    with pytest.raises(ValueError, match=r"has a gradient of shape \[5, 2\]"):
        optimizer.step()


def test_a_sparse_gradient_that_a_hook_keeps_stays_as_it_was():
    (bag, optimizer), kept = after_backward(True), []
    optimizer.zero_grad()
    node = torch.autograd.graph.get_gradient_edge(bag.weight).node
    node.register_hook(lambda _, grads: kept.append(grads[0]))
    for _ in range(2):
        bag(IDS).backward(UPSTREAM)
    assert [torch.equal(x.to_dense(), GRADIENT) for x in kept] == [True, True]


def test_a_hook_on_the_node_may_return_a_sparse_gradient():
    bag, optimizer = after_backward(True)
    out = bag(IDS)
    out.grad_fn.register_hook(lambda grads, _: tuple(x * 2 for x in grads))
    out.backward(UPSTREAM)
    optimizer.step()
    assert torch.equal(bag.weight, 1 - 3 * GRADIENT)
