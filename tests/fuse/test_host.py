"""The program around a fused model cannot tell that it is one."""

import copy
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from helpers import run_python
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import ROWS, WIDTH, Net, Twins, adam, ids_at, leave_behind, plain_step

import fused_pool as fp
from fused_pool._weight import gain

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("error:.*speed-up")]


def everything(table, ids):
    return table(ids) + table.weight[ids] + 0.01 * table.weight.pow(2).sum()


def test_copies_are_plain():
    twins = Twins().train()
    twins.weight.note, twins.ours.fusion = "mine", twins.fusion
    model, optimizer = pickle.loads(pickle.dumps(twins.sides[0]))
    weights = [x.table.weight for x in (model, copy.deepcopy(twins.ours))]
    weights += [copy.copy(twins.weight), type(twins.weight)(twins.weight.data)]
    assert {type(x) for x in weights} == {nn.Parameter} and model.table.weight.note == "mine"
    assert {type(x) for x in twins.ours.state_dict().values()} == {torch.Tensor}
    assert type(twins.ours.table) is nn.Embedding and vars(twins.weight) == {"note": "mine"}
    assert model.fusion is None and repr(twins.weight) == repr(model.table.weight)
    plain_step(model, optimizer, ids_at(0))
    assert type(model.table.weight.grad) is torch.Tensor


def test_a_parameter_made_from_it_shares_its_rows():
    twins = Twins().train()
    for other in nn.Parameter(twins.weight), nn.Embedding.from_pretrained(twins.weight).weight:
        assert other.data_ptr() == twins.weight.data_ptr() and type(other) is nn.Parameter
    assert not other.requires_grad and twins.train().is_deferred()


@pytest.mark.parametrize("sparse", [False, True])
def test_what_is_stored_loads_without_the_package(tmp_path, sparse):
    model = nn.Sequential(nn.EmbeddingBag(ROWS, WIDTH, sparse=sparse), nn.Linear(WIDTH, 1))
    fp.fuse(model, optimizer := torch.optim.Adagrad(model.parameters()))
    model(ids := ids_at(0)).sum().backward()
    optimizer.step()
    states = model.state_dict(keep_vars=True), optimizer.state_dict()
    torch.save((model, optimizer, states, ids, model(ids)), tmp_path / "all")
    for strict in False, True:
        torch.export.save(
            torch.export.export(model, (ids,), strict=strict), tmp_path / f"{strict}.pt2"
        )
    if hasattr(torch.jit, "script"):
        torch.jit.script(model).save(tmp_path / "scripted")
        torch.jit.trace(model, ids).save(tmp_path / "traced")
    code = f"""
        import os, sys, torch
        sys.modules["fused_pool"] = None
        os.chdir({str(tmp_path)!r})
        model, _, _, ids, expected = torch.load("all", weights_only=False)
        models = [model, *(torch.export.load(f"{{x}}.pt2").module() for x in (False, True))]
        models += [torch.jit.load(x) for x in ("scripted", "traced") if os.path.exists(x)]
        for model in models:
            torch.testing.assert_close(model(ids), expected)
    """
    run_python(code=code)
    torch.save(states, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue()))[0], model.state_dict())


@pytest.mark.parametrize("swaps", [False, True])
def test_casting_and_loading(swaps):
    twins = Twins(Net())
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        for model, _ in twins.sides:
            model.float().double().to("cpu")
        twins.train()
        saved = Net().double().state_dict()
        for model, optimizer in twins.sides:
            optimizer.zero_grad()
            model.load_state_dict(saved)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert twins.train().is_deferred()


@pytest.mark.parametrize("in_place", [False, True])
def test_resizing_a_vocabulary(in_place):
    twins = Twins().train()
    for model, optimizer in twins.sides:
        old = model.table.weight
        rows, state = torch.cat([old.data, old.data[:9]]), optimizer.state.pop(old)
        optimizer.zero_grad()
        if in_place:
            old.data = rows
        else:
            model.table = nn.Embedding.from_pretrained(rows, freeze=False)
            optimizer.param_groups[0]["params"][0] = model.table.weight
        grown = {k: torch.cat([x, x[:9]]) if x.dim() else x for k, x in state.items()}
        optimizer.state[model.table.weight] = grown
    assert twins.train().is_deferred() and "[49 × 2]" in str(twins.fusion)


def test_resizing_without_the_state_raises_as_in_torch():
    twins = Twins().train()
    twins.weight.data = torch.cat([twins.weight.data] * 2)
    before = twins.weight.detach().clone()
    with pytest.raises(RuntimeError, match="size"):
        plain_step(*twins.sides[0], ids_at(0))
    assert torch.equal(twins.weight, before)


def test_tying():
    twins = Twins(Net(use=lambda table, ids: table(ids) + table.head(table(ids))[..., :1]).double())
    for model, _ in twins.sides:
        model.table.head = nn.Linear(WIDTH, ROWS, bias=False)
        model.table.head.weight = model.table.weight
    with pytest.warns(match="`linear` gives it a gradient"):
        twins.train()


def test_freezing_and_averaging():
    twins = Twins().train()
    means = [AveragedModel(model) for model, _ in twins.sides]
    for is_learnt in False, True:
        for (model, _), mean in zip(twins.sides, means, strict=True):
            model.table.requires_grad_(is_learnt)
            mean.update_parameters(model)
        assert twins.train().is_deferred() == is_learnt
    assert_close(*(mean.state_dict() for mean in means))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def use(table, ids):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda x: x * everything(table, ids), one, use_reentrant=reentrant)

    assert Twins(Net(use=use).double()).train().is_deferred()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled(fullgraph, backend):
    torch.compiler.reset()
    twins = Twins(Net(use=everything).double())
    twins.ours.compile(backend=backend, fullgraph=fullgraph)
    with pytest.warns(match="compiled whole") if fullgraph else nullcontext():
        twins.train(2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert twins.train(3).is_deferred() != fullgraph
    with torch.no_grad():
        assert_close(*(model(ids_at(0)) for model, _ in twins.sides))


def test_compiled_code_may_write_between_backward_and_the_step():
    halve = torch.compile(torch.no_grad()(lambda w: w.mul_(0.5)), backend="aot_eager")

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        model(ids).backward()
        halve(model.table.weight)
        optimizer.step()

    with pytest.warns(match="changed between an L2 term's backward pass and the step"):
        Twins(Net(use=everything).double()).train(step=step)


@pytest.mark.parametrize("inputs", [lambda x: x.table.weight, Net.parameters])
def test_backward_to_some_inputs(inputs):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        model(ids).backward(inputs=inputs(model))
        optimizer.step()

    assert Twins().train(step=step).is_deferred()


def test_a_compiled_step():
    torch.compiler.reset()
    twins = Twins(Net(use=everything))
    assert twins.train(step=torch.compile(plain_step, backend="aot_eager")).is_deferred()


def test_our_other_tools_take_it():
    twins = Twins(Net()).train()
    publisher, server = fp.sync.Publisher(twins.ours), Net()
    subscriber = fp.sync.Subscriber(server)
    for _ in range(2):
        assert twins.train(1).is_deferred()
        subscriber.apply(publisher.changes())
        assert_close(server.state_dict(), twins.ours.state_dict(), rtol=0, atol=0)
    fp.convert(twins.ours, embeddings=True)
    assert twins.train().is_deferred()

    model = Twins(Net()).train().ours
    fusion = fp.fuse(model, optimizer := adam(model.parameters()))
    expected = fp.quantize(copy.deepcopy(model), embeddings=True).state_dict()
    assert leave_behind(model.table.weight)
    assert_close(fp.quantize(model, embeddings=True).table.packed, expected["table.weight"])
    fusion.remove()
    assert type(optimizer.param_groups[0]["params"][0]) is nn.Parameter


def test_remove_leaves_plain_torch():
    twins = Twins(Net(use=everything).double()).train()
    assert leave_behind(twins.weight)
    twins.fusion.remove()
    assert type(twins.weight) is nn.Parameter and type(twins.weight.grad) is torch.Tensor
    assert not any(x for name, x in vars(twins.optimizer).items() if name.endswith("_hooks"))
    assert vars(twins.optimizer).keys() == vars(twins.twin_optimizer).keys()
    assert not twins.train().is_deferred()
    twins.fusion.remove()


def test_nothing_else_in_the_process_changes():
    code = """
        import torch, torch._dynamo, torch.nn.functional as F, fused_pool as fp
        from torch import nn
        from torch.optim import optimizer as optimizers
        model = nn.Embedding(100_000, 8)
        optimizer = torch.optim.Adam(model.parameters())
        def facts():
            classes = nn.Module, nn.Embedding, nn.Parameter, torch.Tensor, torch.optim.Adam
            hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
            things = *map(vars, (*classes, F, nn.utils, nn.utils.clip_grad)), *hooks
            ids = [{k: id(x) for k, x in own.items()} for own in things]
            return ids, torch.get_rng_state().tolist()
        before = facts()
        fp.fuse(model, optimizer)
        (model(torch.tensor([1])).sum() + model.weight.norm()).backward()
        optimizer.step()
        assert facts() == before
        key = torch._C._parse_dispatch_key("DeferredInit")
        assert not torch._C._dispatch_has_backend_fallback(key)
        for _ in range(3):  # after which rows are behind
            optimizer.zero_grad()
            model(torch.tensor([1])).sum().backward()
            optimizer.step()
        assert facts() == before
    """
    run_python(code=code)


def _on_ranks(rank, world):
    gain._LARGE_ON_CPU = 1

    def run(wrap, sparse, when):
        torch.manual_seed(0)
        net = Net(nn.Embedding(ROWS, WIDTH, sparse=sparse), None if sparse else everything).double()
        model = wrap(net) if when != "before" else net
        optimizer = torch.optim.Adagrad(net.parameters(), 0.1, eps=1e-3)
        fusion = when and fp.fuse(model, optimizer)
        model = wrap(net) if when == "before" else model
        losses = [plain_step(model, optimizer, ids_at(step * world + rank)) for step in range(4)]
        assert not fusion or "table.weight" in str(fusion)
        return losses

    for sparse in False, True:
        for when in "before", "after":
            assert_close(*(run(DistributedDataParallel, sparse, x) for x in (when, None)))

    def shard(net):
        return fully_shard(net, mesh=init_device_mesh("cpu", (world,)))

    with pytest.warns(match="DTensor"):
        assert_close(run(shard, False, "after"), run(shard, False, None))


def test_ddp_and_fsdp_are_right():
    on_ranks(2, _on_ranks)
