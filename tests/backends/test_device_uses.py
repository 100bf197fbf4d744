"""What people do after ``model.cuda()``, each beside the CPU or torch."""

import copy

import pytest
import torch
import torch.distributed as dist
from devices import DEVICE, HAS_GPU, as_default
from formulas import NAMES, make
from helpers import T
from streams import busy_side_stream
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied

pytestmark = pytest.mark.gpu
IDS = torch.randint(50, (4 if HAS_GPU else 3, 4, 3), generator=torch.manual_seed(0))


def net(table):
    return nn.Sequential(table, nn.Linear(table.embedding_dim, 1))


def train(model, optimizer, call=None, batches=IDS):
    for ids in batches.to(next(model.parameters()).device):
        optimizer.zero_grad()
        (call or model)(ids).float().square().mean().backward()
        fp.optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model


def assert_alike(ours, theirs, **options):
    assert_close(ours.state_dict(), theirs.state_dict(), check_device=False, **options)


@pytest.mark.parametrize("name", NAMES)
def test_a_hashed_table_that_evicts(name):
    theirs = net(fp.HashedEmbeddingBag(14, 8, seed=0))
    ours = copy.deepcopy(theirs).to(DEVICE)
    train(theirs, make(name, theirs.parameters(), lr=0.01))
    with as_default("triton"):
        train(ours, make(name, ours.parameters(), lr=0.01, defer=True))
    assert ours[0].counts()["evictions"] and unmultiplied(ours[0].weight.grad)
    assert_alike(ours, theirs)


def test_an_eviction_between_backward_and_the_step(parts):
    def run(device, defer):
        table = fp.HashedEmbeddingBag(4, 2, mode="sum", seed=0, device=device)
        optimizer = fp.optim.Adam(table.parameters(), lr=0.1, defer=defer)
        for ids in [3], [1, 2], [7, 8]:  # the last evict 3
            table(T([ids], device=device)).sin().sum().backward()
        optimizer.step()
        return table

    theirs = run("cpu", False)
    with as_default("triton"):
        assert_alike(run(DEVICE, True), theirs)


def test_edits_of_a_hashed_table(triton):
    table = fp.HashedEmbeddingBag(10, 8).to(DEVICE)
    table.assign([7, 8], torch.ones(2, 8))
    assert table.remove([7]) == 1
    assert table.eval()(T([[7], [8]], device=DEVICE)).sum(1).tolist() == [0, 8]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dim", [6, 12, 16, 50])
@pytest.mark.parametrize("kind", [fp.EmbeddingBag, fp.Embedding, fp.HashedEmbeddingBag])
def test_quantised_tables(kind, dim, bits):
    (table := kind(50, dim))(IDS[0])
    served = fp.quantize(table.eval(), bits, embeddings=True)
    expected = served(IDS[0])
    with as_default("triton"):
        assert_close(served.to(DEVICE)(IDS[0].to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize("kind", [fp.EmbeddingBag, fp.HashedEmbeddingBag])
def test_a_server_is_refreshed(kind):
    model, served = net(kind(200, 8, sparse=True)).to(DEVICE), net(kind(200, 8)).eval()
    publisher, subscriber = fp.sync.Publisher(model), fp.sync.Subscriber(served)
    subscriber.apply(publisher.changes())
    with as_default("triton"):
        train(model, fp.optim.SGD(model.parameters(), lr=0.1, defer=True))
        expected = model.eval()(IDS[0].to(DEVICE))
    subscriber.apply(publisher.changes())
    assert_close(served(IDS[0]), expected.cpu())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_is_deferred(mode, sparse):
    torch.compiler.reset()
    theirs = net(nn.Embedding(50, 8))
    ours = fp.convert(copy.deepcopy(theirs), embeddings=True, sparse=sparse).to(DEVICE)
    train(theirs, torch.optim.Adagrad(theirs.parameters(), lr=0.1, eps=0.1))
    how = {"mode": mode} if HAS_GPU else {"backend": "aot_eager"}  # the CPU has no CUDA graphs
    with as_default("triton"):
        optimizer = make("Adagrad", ours.parameters(), eps=0.1, defer=True)
        train(ours, optimizer, torch.compile(ours, **how))
    assert unmultiplied(ours[0].weight.grad)
    assert_alike(ours, theirs)


def test_a_model_in_bfloat16():
    theirs = net(fp.Embedding(50, 8, sparse=True)).bfloat16()
    ours = copy.deepcopy(theirs).to(DEVICE)
    train(theirs, fp.optim.AdamW(theirs.parameters(), defer=True))
    with as_default("triton"):
        train(ours, fp.optim.AdamW(ours.parameters(), defer=True))
    assert_alike(ours, theirs, rtol=len(IDS) * 2**-7, atol=1e-3)  # a rounding apart in each step


def test_a_step_keeps_to_the_current_stream():
    theirs, batches = net(fp.Embedding(50, 8, sparse=True)), IDS.to(DEVICE)
    start, ours = (copy.deepcopy(theirs).to(DEVICE) for _ in "ab")
    train(theirs, fp.optim.Adam(theirs.parameters()))
    with as_default("triton"), fp.deferred_checks():
        # This compiles, which would outlast the delay, and spoils the weights.
        train(ours, fp.optim.Adam(ours.parameters(), lr=1, defer=True))
        with busy_side_stream():
            ours.load_state_dict(start.state_dict())
            train(ours, fp.optim.Adam(ours.parameters(), defer=True), batches=batches)
    assert_alike(ours, theirs)


def test_rows_past_2_to_31_elements(triton):
    rows = 2**28 + 5  # of which only two are ever touched
    weight = torch.empty(rows, 8, dtype=torch.float16, device=DEVICE)
    weight[3], weight[-1] = 1, 2
    bag = fp.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
    optimizer = fp.optim.SGD(bag.parameters(), lr=1, defer=True)
    (out := bag(T([[rows - 1, 3]], dtype=torch.int32, device=DEVICE))).sum().backward()
    optimizer.step()
    assert [x.tolist() for x in (out[0], bag.weight[3], bag.weight[-1])] == [
        [3] * 8,
        [0] * 8,
        [1] * 8,
    ]


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if HAS_GPU else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_only_a_sparse_table_that_ddp_holds_is_written(one_rank, triton):
    inside, beside = (fp.EmbeddingBag(50, 8, sparse=True, device=DEVICE) for _ in "ab")
    _optimizer = fp.optim.SGD([inside.weight, beside.weight], defer=True)
    wrapped, ids = DistributedDataParallel(inside), IDS[0].to(DEVICE)
    with wrapped.no_sync():  # NCCL cannot average a sparse gradient
        (wrapped(ids) + beside(ids)).sum().backward()
    assert [bool(unmultiplied(x.weight.grad)) for x in (inside, beside)] == [False, True]


@pytest.mark.parametrize("kind", ["sparse", "unpooled", "hashed"])
def test_shards_on_one_rank(one_rank, triton, tmp_path, kind):
    tables = {
        "sparse": nn.EmbeddingBag(50, 8, sparse=True),
        "unpooled": nn.Embedding(50, 8),
        "hashed": fp.HashedEmbeddingBag(60, 8, seed=0),
    }
    whole = net(tables[kind]).to(DEVICE)
    sharded = DistributedDataParallel(fp.distributed.shard_tables(copy.deepcopy(whole)))
    for model in whole, sharded:
        train(model, optimizer := fp.optim.SGD(model.parameters(), lr=0.1, defer=True))
    fp.distributed.save(tmp_path, sharded, optimizer)
    train(sharded, optimizer)
    fp.distributed.load(tmp_path, sharded, optimizer)
    assert_close(*(model(IDS[0].to(DEVICE)) for model in (sharded, whole)))


if HAS_GPU:  # nothing can stand in for this function

    def test_graphed_callables(triton):
        theirs, ids = net(nn.Embedding(50, 8)).to(DEVICE), IDS.to(DEVICE)
        ours = fp.convert(copy.deepcopy(theirs), embeddings=True)
        with fp.deferred_checks():
            graphed = torch.cuda.make_graphed_callables(ours, (ids[0].clone(),))
        for model in graphed, theirs:
            model(ids[1]).sin().sum().backward()
        assert_close(ours[0].weight.grad, theirs[0].weight.grad)
