"""torch's own tools take our modules and optimizers as they take torch's."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from helpers import T, column, powers
from torch import nn
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fused_pool as fp

IDS, FLAT = T([[0, 1], [3, 3]]), T([0, 1, 3])


@pytest.mark.parametrize(
    ("ours", "call"),
    [
        (IndexError, {"input": T([[4]])}),
        (IndexError, {"input": T([[-1]]), "mode": "max"}),
        (ValueError, {"input": FLAT, "offsets": T([1, 2])}),
        (ValueError, {"input": FLAT, "offsets": T([0, 4])}),
        (ValueError, {"input": FLAT, "offsets": T([[0]])}),
        (ValueError, {"input": FLAT}),
        (ValueError, {"input": IDS, "offsets": T([0])}),
        (ValueError, {"input": IDS, "per_sample_weights": torch.ones(2, 2), "mode": "max"}),
        (ValueError, {"input": IDS, "per_sample_weights": torch.ones(2)}),
        (ValueError, {"input": IDS, "padding_idx": 4}),
        (ValueError, {"input": IDS, "mode": "min"}),
        (ValueError, {"input": IDS, "weight": torch.ones(4)}),
        (TypeError, {"input": IDS, "per_sample_weights": IDS}),
        (TypeError, {"input": IDS.float()}),
        (TypeError, {"input": FLAT, "offsets": T([0.0])}),
        (TypeError, {"input": IDS, "weight": torch.ones(4, 1, dtype=torch.long)}),
    ],
)
def test_errors_are_caught_as_torchs_are(ours, call):
    call = {"weight": powers(), "mode": "sum", **call}
    with pytest.raises(Exception) as theirs:
        F.embedding_bag(**call)
    with pytest.raises(ours) as caught:
        fp.embedding_bag(**call)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), theirs.type)


def test_a_constructors_error_is_caught_as_torchs_is():
    with pytest.raises(AssertionError):
        fp.EmbeddingBag(4, 1, padding_idx=4)


MODELS = {
    "hashed": lambda: fp.HashedEmbeddingBag(5, 2, admit_after=2),
    "half": lambda: fp.EmbeddingBag(5, 2, sparse=True, dtype=torch.float16),
    "plain": lambda: fp.EmbeddingBag(5, 2, sparse=True),
}


def train(model, optimizer):
    for ids in (IDS, IDS.T):
        model[1](model[0](ids).float()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:.*single process")
@pytest.mark.parametrize(
    ("kind", "rule"), [("hashed", "Adam"), ("half", "SGD"), ("half", "Adam"), ("plain", "FTRL")]
)
def test_distributed_checkpoint_resumes_a_fresh_optimizer(tmp_path, kind, rule):
    def make():
        model = nn.Sequential(MODELS[kind](), nn.Linear(2, 1))
        options = {"momentum": 0.5, "dampening": 0.5} if rule == "SGD" else {}
        return model, getattr(fp.optim, rule)(model.parameters(), 0.1, **options)

    first, second = make(), make()
    train(*first)
    dcp.save(dict(enumerate(get_state_dict(*first))), checkpoint_id=tmp_path)
    before = copy.deepcopy(second[0].state_dict())
    state = {str(i): x for i, x in enumerate(get_state_dict(*second))}
    assert_close(second[0].state_dict(), before, rtol=0, atol=0)
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["0"], optim_state_dict=state["1"])
    train(*first), train(*second)
    assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_an_optimizer_that_was_made_before_the_cast():
    optimizer = fp.optim.Adam((model := nn.Sequential(MODELS["plain"]())).parameters())
    state = get_state_dict(model.bfloat16(), optimizer)[1]["state"]["0.weight"]
    assert state["step"] == 0 and not state["exp_avg"].any()


def test_state_allocated_early_follows_what_changes_before_the_first_step():
    optimizer = fp.optim.Adagrad((table := MODELS["half"]()).parameters())
    optimizer.param_groups[0]["initial_accumulator_value"] = 3
    table.weight.data = powers(torch.float16).data
    table(T([[1]])).backward()
    optimizer.step()
    assert column(optimizer.state[table.weight]["sum"]) == [3, 4, 3, 3]


def test_state_allocated_early_does_not_dampen_the_first_step():
    table = fp.EmbeddingBag.from_pretrained(powers(torch.float16), False, sparse=True)
    optimizer = fp.optim.SGD(table.parameters(), 1, momentum=0.5, dampening=0.5)
    table(T([[1]])).sum().backward()
    optimizer.step()
    assert column(table.weight) == [1, 9, 100, 1000]


@pytest.mark.parametrize("quantised", [False, True])
def test_state_can_be_read_and_set_by_name(quantised):
    def make(device):
        table = fp.HashedEmbeddingBag(5, 2, device=device)
        table(IDS.to(device))
        return nn.Sequential(fp.quantize(table) if quantised else table).eval()

    source, blank = make("cpu"), make("meta")
    assert get_state_dict(source, [])[0].keys() == source.state_dict().keys()
    for i, (name, value) in enumerate(source[0].state_dict().items()):
        if i > 3 and not quantised:
            with pytest.raises(RuntimeError, match="Load a whole state dict"):
                blank(IDS)
        assert getattr(blank[0], name).shape == value.shape
        is_buffer = name in dict(blank[0].named_buffers())
        setattr(blank[0], name, value if is_buffer else nn.Parameter(value, False))
    assert_close(blank.state_dict(), source.state_dict())
    assert torch.equal(blank(IDS), source(IDS))


@pytest.mark.parametrize("sparse", [False, True])
def test_hashed_tables_under_a_flop_counter(sparse):
    table = fp.HashedEmbeddingBag(3, 2, sparse=sparse)
    model, results = fp.EmbeddingBagCollection({"a": table}), []
    for module, watching in (
        (copy.deepcopy(model), torch.enable_grad()),
        (model, FlopCounterMode(display=False)),
    ):
        with watching:
            out = module({"a": IDS}) + module.embedding_bags["a"](IDS + 1)
            (out @ out).sum().backward()
        results.append((out, next(module.parameters()).grad))
    assert_close(*results)
    assert watching.get_total_flops() == 3 * 16


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tables_are_built_from_fake_tensors():
    with FakeTensorMode():
        assert copy.deepcopy(fp.HashedEmbeddingBag(3, 2)).weight.shape == (3, 2)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(powers())
        table = fp.EmbeddingBag.from_pretrained(powers(), mode="max")
        self.tables = fp.EmbeddingBagCollection({"items": table})

    def forward(self, ids):
        pooled = fp.embedding_seq_pool(ids, self.weight, padding_idx=1)
        return fp.embedding_bag(ids, self.weight, mode="sum"), pooled, self.tables({"items": ids})


def test_symbolic_trace():
    graph = torch.fx.symbolic_trace(Functional())
    for module in (graph, pickle.loads(pickle.dumps(graph))):
        assert list(map(column, module(IDS))) == [[11, 2000], [1, 2000], [10, 1000]]


ignores_the_tracer = pytest.mark.filterwarnings(
    "ignore:.*might cause the trace", "ignore:.*constants in the trace", "ignore:.*torch.jit.trace"
)


@ignores_the_tracer
@pytest.mark.parametrize("shape", [(2, 3), (4, 1)])
def test_a_traced_embedding_takes_other_shapes(shape):
    model = nn.Sequential(fp.Embedding.from_pretrained(powers()))
    example, ids = torch.zeros(3, 2, dtype=torch.int64), torch.randint(4, shape)
    traced = [torch.jit.trace(model, example)] if hasattr(torch.jit, "trace") else []
    for graph in (torch.fx.symbolic_trace(model), *traced):
        assert torch.equal(graph(ids), powers()[ids])


@ignores_the_tracer
def test_tracing_a_quantised_hashed_table():
    (table := fp.HashedEmbeddingBag(5, 2))(IDS)
    model = fp.quantize(nn.Sequential(table))
    traced = [torch.jit.trace(model, IDS)] if hasattr(torch.jit, "trace") else []  # 2.16 lacks it
    for graph in (torch.fx.symbolic_trace(model), *traced):
        assert torch.equal(graph(IDS + 1), model(IDS + 1))


@pytest.mark.parametrize("assign", [False, True])
def test_modules_that_swap_their_parameters(monkeypatch, assign):
    source, table = fp.HashedEmbeddingBag(5, 2), fp.HashedEmbeddingBag(5, 2)
    expected, weight = source(IDS), table.weight
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    table.load_state_dict(source.state_dict(), assign=assign)
    assert table.double().weight is weight
    assert_close(table.eval()(IDS).float(), expected)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("sparse", [False, True])
def test_compiled_autograd(sparse):
    table = fp.EmbeddingBag.from_pretrained(powers(), False, mode="sum", sparse=sparse)
    weights = torch.ones(2, 2, requires_grad=True)
    for ids, factors in (IDS, None), (IDS - IDS, None), (IDS, weights):
        table.zero_grad()
        with compiled_autograd._enable(torch.compile(backend="eager")):
            table(ids, None, factors).sum().backward()
        assert column(table.weight.grad) == ids.flatten().bincount(minlength=4).tolist()
    assert column(weights.grad) == [1, 10, 1000, 1000]


@pytest.mark.parametrize("rule", [fp.optim.Adagrad, fp.optim.RowwiseAdagrad])
def test_adagrad_shares_its_state(rule):
    table = fp.EmbeddingBag(4, 1, mode="sum", sparse=True)
    optimizer = rule(table.parameters(), initial_accumulator_value=1)
    optimizer.share_memory()
    shared = optimizer.state[table.weight]["sum"]
    table(IDS).sum().backward()
    optimizer.step()
    assert shared.is_shared() and column(shared) == [2, 2, 1, 5]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_may_come_again(reentrant):
    table = fp.HashedEmbeddingBag(2, 1, mode="sum")
    scale = torch.ones((), requires_grad=True)

    def run(ids):
        return checkpoint(lambda x: table(ids) * x, scale, use_reentrant=reentrant)

    table.eval()(T([[1, 2]]))
    for ids in T([[[1, 2]], [[3, 4]], [[1, 2]]]):
        table.train()
        scale.grad = None
        (out := run(ids)).backward()
        assert scale.grad == out
    (out := run(T([[3, 4]]))).backward(retain_graph=True)
    table(T([[1, 2]])), run(T([[3, 4]]))
    with pytest.raises(RuntimeError, match="cannot be recomputed"):
        out.backward()
