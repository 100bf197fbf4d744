"""Whole models on the device. Without a GPU, `devices` stands in for one."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices import DEVICE, GPU_BACKENDS, HAS_GPU, as_default
from helpers import MODES, T, column, powers, random_bags, same_bits, split
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import busy_side_stream, capture, watching
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.testing import reference

pytestmark = pytest.mark.gpu
every_backend = pytest.mark.parametrize("name", GPU_BACKENDS)


def on_device(values):
    return T(values, device=DEVICE)


def model_and_batch(device="cpu", **features):
    tables = {
        mode: fp.EmbeddingBag(30, 4 + 8 * i, mode=mode, padding_idx=i or None, sparse=True)
        for i, mode in enumerate(MODES)
    }
    features = {**dict(zip(MODES, MODES, strict=True)), **features}
    batch = {name: random_bags([3, 0, 9, 1, 2], 30) for name in features}
    batch["sqrtn"] += (torch.rand(15),)
    return fp.EmbeddingBagCollection(tables, features).to(device), moved(batch, device)


def moved(batch, device):
    return {name: tuple(x.to(device) for x in value) for name, value in batch.items()}


@every_backend
@pytest.mark.parametrize("rule", [x for x in fp.optim.__all__ if x[0].isupper()])
def test_trains_as_on_the_cpu(name, rule):
    def train(model, batch):
        optimizer = getattr(fp.optim, rule)(model.parameters(), lr=0.01)
        for passes in (1, 2):
            optimizer.zero_grad()
            for _ in range(passes):
                model(batch).sin().sum().backward()
            fp.optim.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()["state"]

    model, batch = model_and_batch(shared="mean")
    expected = train(copy.deepcopy(model), batch)
    with as_default(name):
        assert_close(train(model.to(DEVICE), moved(batch, DEVICE)), expected, check_device=False)


@every_backend
def test_hashed_table(name):
    def train(device):
        table = fp.HashedEmbeddingBag(5, 8, padding_idx=-1, seed=0, device=device)
        optimizer = fp.optim.Adam(table.parameters())
        for start in (0, 3, 9):
            ids = T([[start, -1, start + 1], [start + 2, 7, 7]], device=device)
            table(ids, lengths=T([3, 2], device=device)).sin().sum().backward()
            optimizer.step()
        return table.state_dict(), table.eval()(T([[9, 1000]], device=device))

    expected = train("cpu")
    with as_default(name):
        assert_close(train(DEVICE), expected, check_device=False)


@every_backend
def test_every_device_is_usable_after_a_bad_id(name):
    for device in [f"cuda:{i}" for i in range(torch.cuda.device_count())] or ["cpu"]:
        bag = fp.EmbeddingBag.from_pretrained(powers().detach(), mode="sum").to(device)
        with as_default(name):
            with pytest.raises(IndexError, match=r"ids\[1, 0\] = 1000000000000 is outside"):
                bag(T([[0], [10**12]], device=device))
            assert column(bag(T([[0, 3]], device=device))) == [1001]


def test_max_norm_on_a_view_and_with_no_ids():
    whole = torch.ones(2, 8, device=DEVICE)
    for ids in [], [0]:
        fp.embedding(on_device(ids).long(), whole[:, :4], max_norm=1)
    assert_close(whole.cpu(), T([[0.5] * 4 + [1] * 4, [1] * 8]))


def test_mixed_devices():
    other = "cpu" if HAS_GPU else "meta"
    with pytest.raises(ValueError, match=f"ids is on {other}, but the table is on {DEVICE}"):
        fp.embedding_seq_pool(T([[0]], device=other), powers().to(DEVICE))


def test_deterministic_algorithms_rule_out_cusparse():
    with as_default("cusparse"):
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(RuntimeError, match="same bits"):
                fp.embedding_seq_pool(on_device([[0]]), powers().to(DEVICE), backend="cusparse")
        finally:
            torch.use_deterministic_algorithms(False)


@every_backend
def test_current_stream(name):
    bag = fp.EmbeddingBag(4, 1, mode="sum", sparse=True, device=DEVICE)
    values, ids = powers().detach().to(DEVICE), on_device([[1, 3]])
    with as_default(name):
        bag(ids)  # compiles, which would outlast the delay
        with busy_side_stream():
            bag.weight.data.copy_(values)
            out = bag(ids)
    assert column(out) == [1010]


@every_backend
@given(data=st.data(), open_end=st.booleans(), kind=st.sampled_from(["offsets", "lengths"]))
def test_garbage_is_treated_as_on_the_cpu(name, data, open_end, kind):
    numbers = st.integers(-1, 4) | st.sampled_from([2**31, 2**32 + 1, -(2**63), 2**63 - 1])
    ids, bounds = (T(data.draw(st.lists(numbers, max_size=4)), dtype=torch.long) for _ in "ab")

    def outcome(device):
        bag = fp.EmbeddingBag.from_pretrained(powers().detach(), include_last_offset=not open_end)
        try:
            return bag.to(device)(ids.to(device), **{kind: bounds.to(device)}).tolist()
        except (IndexError, ValueError) as error:
            return repr(error)

    expected = outcome("cpu")
    with as_default(name):
        assert outcome(DEVICE) == expected


ODD_CALLS = {
    "table": [(4, 2), (4, 2), (4, 2), (4,), (4, 0), (0, 2), (4, 2, 1)],
    "ids": [(3,), (3,), (3, 2), (3, 2), (), (0,), (0, 2), (3, 0), (3, 2, 1)],
    "offsets": [None, None, (1,), (1,), (0,), (), (1, 1)],
    "weights": [None, None, None, (3,), (3, 2)],
    "integers": [torch.int64, torch.int64, torch.int32, torch.int16, torch.float32],
    "floats": [torch.float32, torch.float32, torch.float16, torch.float64, torch.int64],
    "mode": ["sum", "max", "unpooled"],
}


@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_odd_shapes_and_dtypes_are_treated_as_on_the_cpu(random):
    chosen = {name: random.choice(values) for name, values in ODD_CALLS.items()}

    def outcome(device):
        def made(name, kind, fill):
            shape, dtype = chosen[name], chosen[kind] if kind else None
            return shape if shape is None else torch.full(shape, fill, dtype=dtype, device=device)

        ids, table = made("ids", "integers", 1), made("table", None, 2.0)
        rest = {"mode": chosen["mode"], "per_sample_weights": made("weights", "floats", 3)}
        try:
            if chosen["mode"] == "unpooled":
                return repr(fp.embedding(ids, table).cpu())
            return repr(fp.embedding_bag(ids, table, made("offsets", "integers", 0), **rest).cpu())
        except Exception as error:
            return repr(error)

    expected = outcome("cpu")
    with as_default("triton"):
        assert outcome(DEVICE) == expected


def test_an_error_in_a_collection_names_its_feature(triton):
    model, batch = model_and_batch(DEVICE)
    batch["mean"][0][2] = 30
    with pytest.raises(IndexError, match=r"feature 'mean': ids\[2\] = 30 is outside"):
        model(batch)


@every_backend
def test_sparse_backward_waits_once(name):
    bag = fp.EmbeddingBag(30, 8, padding_idx=0, sparse=True, device=DEVICE)
    ids, weights = torch.randint(30, (20, 5), device=DEVICE), torch.rand(20, 5, device=DEVICE)
    with as_default(name):
        loss = bag(ids, per_sample_weights=weights).sum()
        torch.autograd.grad(loss, bag.weight, retain_graph=True)  # a thread's first makes its flags
        with watching() as seen:
            loss.backward()
    assert len(seen.waits) == 1


def test_written_gradients_take_one_wait_a_stage(triton):
    model, batch = model_and_batch(DEVICE)
    torch.autograd.grad(model(batch).sum(), [*model.parameters()])  # which makes the flags
    with watching() as forward:
        loss = model(batch).sum()
    optimizer = fp.optim.Adam(model.parameters())
    with watching() as backward:
        loss.backward()
    optimizer.step()
    with watching(optimizer) as step:
        optimizer.step()
    assert [len(x.waits) for x in (forward, backward, step)] == [1, 1, 1]


@pytest.mark.large
def test_hot_rows(triton):
    """Groups that start and end inside, and exactly at the ends of, both sizes of piece."""
    counts = T([4096, 1, 63, 64, 8200, 127, 200])
    ids = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))].to(DEVICE)
    lengths, results = on_device([len(ids) - 5000, 5000]), []
    for weights in [torch.ones(len(ids)), *[torch.rand(len(ids))] * 2]:
        table = torch.ones(7, 4, device=DEVICE, requires_grad=True)
        options = {"lengths": lengths, "padding_idx": 6, "per_sample_weights": weights.to(DEVICE)}
        fp.embedding_seq_pool(ids, table, **options).sum().backward()
        results.append(table.grad)
    assert results[0][:, 3].tolist() == [*counts[:6].tolist(), 0]
    assert same_bits(*results[1:])


@pytest.mark.parametrize("mode", ["weighted", "sqrtn", "max"])
@pytest.mark.large
def test_long_bags_among_short_ones_are_split(triton, mode):
    """Bags that start and end inside, and exactly at the ends of, the pieces of 256 ids."""
    ids, offsets = random_bags([3, 256, 0, 253, 513, 7200, 1], 40)
    table, weights = torch.randint(-8, 9, (40, 4)).float(), torch.randint(3, ids.shape).float()
    options = {"mode": mode.replace("weighted", "sum"), "padding_idx": 5}
    by_id = {"per_sample_weights": weights.to(DEVICE)} if mode == "weighted" else {}
    by_bag = {name: split(weights, offsets) for name in by_id}
    inputs = [x.to(DEVICE) for x in (ids, table, offsets)]
    with watching() as seen:
        out = fp.embedding_seq_pool(*inputs, **options, **by_id)
    assert seen.work.count("_pool_one") == 2
    expected = reference(split(ids, offsets), table, **options, **by_bag).output
    assert_close(out.cpu(), expected.float())


class TestDeferredChecks:
    @pytest.fixture(autouse=True)
    def _bag(self, triton):
        self.bag = fp.EmbeddingBag.from_pretrained(powers().detach(), False, mode="sum").to(DEVICE)

    def test_forward_does_not_wait(self):
        model, batch = model_and_batch(DEVICE)
        ids, lengths, expected = on_device([0, 1, 3]), on_device([2, 1]), model(batch)
        with fp.deferred_checks(), watching() as seen:
            outs = self.bag(ids, lengths=lengths), model(batch)
        assert not seen.waits
        assert column(outs[0]) == [11, 1000]
        assert torch.equal(outs[1], expected)

    @pytest.mark.parametrize(
        ("ids", "offsets", "error", "now", "later"),
        [
            ([1, 4], [0, 1], IndexError, r"ids\[1\] = 4 is outside", "an id was outside"),
            ([1, 1], [0, 1, 3], ValueError, r"offsets\[2\] = 3 is past", "offsets or lengths"),
        ],
    )
    def test_reports_on_leaving_the_outermost(self, ids, offsets, error, now, later):
        for good_calls, message in [(1, now), (20, later)]:
            outs = []
            with pytest.raises(error, match=message), fp.deferred_checks():
                with fp.deferred_checks():
                    outs.append(self.bag(on_device(ids), on_device(offsets)))
                outs += [self.bag(on_device([[0]])) for _ in range(good_calls)]
            assert len(outs) == 1 + good_calls
            assert outs[0][0] == 10 and outs[0][1].isnan()
        with fp.deferred_checks():
            assert self.bag(on_device([[0]])) == 1

    def test_many_blocks_leave_torch_as_it_was(self):
        for _ in range(100):
            with fp.deferred_checks():
                assert not torch._C._is_multithreading_enabled()
        assert torch._C._is_multithreading_enabled()

    def test_a_written_gradient_and_other_threads_raise_at_once(self):
        ids = on_device([[4]])
        with fp.deferred_checks(), ThreadPoolExecutor(1) as pool:
            assert isinstance(pool.submit(self.bag, ids).exception(), IndexError)
            out = self.bag(ids)
            with pytest.raises(IndexError):
                out.sum().backward()
        assert self.bag.weight.grad is None

    @torch.no_grad()
    def test_cuda_graph(self):
        model, batch = model_and_batch(DEVICE)
        ids = batch["max"][0]
        model(batch)
        with fp.deferred_checks():
            out, replay = capture(lambda: model(batch))
        ids.copy_(ids.flip(0))
        replay()
        assert torch.equal(out, model(batch))
        ids[0] = 30
        with pytest.raises(IndexError), fp.deferred_checks():
            replay()
        assert out[0, -1].isnan()
        with fp.deferred_checks():
            pass  # the fault has been reported, and is forgotten
