"""Checkpoints that are damaged or mixed, replicas that differ, and loads that fail half way."""

import contextlib
import copy
import functools
import itertools
import os
import pickle
import shutil
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import T, own
from ranks import scenario
from torch import nn
from torch.testing import assert_close

import fused_pool as fp
from fused_pool.distributed import load, save, shard
from fused_pool.distributed._checkpoint import stored

PACKAGE = os.path.dirname(fp.__file__)
RELEASED = Path(__file__).parents[1] / "release" / "28154d3" / "checkpoint"
SAMPLED = pytest.mark.parametrize(
    "sampled", [True, pytest.param(False, marks=pytest.mark.exhaustive)]
)


class Noted(nn.Linear):
    """A module with state of its own."""

    def __init__(self, note):
        super().__init__(2, 2)
        self.notes = {"note": note}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes.update(state)


def build(seed, wrap=lambda table: table):
    """Every kind of table between dense layers, and optimizers that have taken a step."""
    torch.manual_seed(seed)
    ids, served = T([[seed + 10, seed + 20, 5]]), fp.HashedEmbeddingBag(3, 2)
    served(ids)
    model = nn.ModuleDict({"first": nn.Linear(2, 2), "served": fp.quantize(served)})
    model["plain"] = wrap(fp.EmbeddingBag(5, 2, sparse=True))
    model["raw"] = wrap(fp.HashedEmbeddingBag(8, 2))
    model["last"] = Noted(seed)
    optimizers = [
        fp.optim.Adagrad([*model.plain.parameters(), *model.raw.parameters()], 0.1 + seed),
        torch.optim.SGD(model.first.parameters(), 0.1 + seed, momentum=0.5),
    ]
    model.first(model.plain(ids % 5) + model.raw(ids)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    return model, optimizers


def listed(value):
    if isinstance(value, dict):
        return {key: listed(x) for key, x in value.items()}
    return (
        own(value).to_dense().tolist() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
    )


def contents(model, optimizers=()):
    found = [model.state_dict(keep_vars=True), *(x.state_dict() for x in optimizers)]
    if "served" in dict(model.named_children()):
        found.append(model.served(T([[10], [11], [20], [21]])))  # through its cached map
    return [listed(x) for x in found]


def gradients(model):
    return [listed(x.grad) for x in model.parameters()]


@contextlib.contextmanager
def refused(pair, error, match=None):
    before = contents(*pair), gradients(pair[0])
    with pytest.raises(error, match=match):
        yield
    assert (contents(*pair), gradients(pair[0])) == before


@contextlib.contextmanager
def replaced(file, data):
    original = file.read_bytes()
    file.write_bytes(data)
    yield
    file.write_bytes(original)


def flipped(data, bit):
    data = bytearray(data)
    data[bit // 8] ^= 1 << bit % 8
    return data


def spread(stop, count):
    return sorted({i * (stop - 1) // (count - 1) for i in range(count)})


@pytest.fixture
def saved(tmp_path):
    save(tmp_path / "saved", *build(1), extra="one")
    return tmp_path / "saved"


@SAMPLED
@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_flipped_bit_or_a_cut_is_refused(saved, name, sampled):
    pair, data, count = build(0), (saved / name).read_bytes(), 6 if sampled else 1000
    flips = (flipped(data, bit) for bit in spread(8 * len(data), count))
    for damaged in itertools.chain(flips, (data[:n] for n in spread(len(data), count // 2))):
        with replaced(saved / name, damaged), refused(pair, OSError, "could not load"):
            load(saved, *pair)
    assert load(saved, *pair) == "one"
    assert contents(*pair) == contents(*build(1))


class Spy:
    unpickled = 0

    def __init__(self):
        self.text = "some text"

    def __setstate__(self, state):
        Spy.unpickled += 1


def test_damage_is_found_before_it_is_unpickled(tmp_path, monkeypatch):
    save(tmp_path, model := nn.Linear(1, 1), extra=Spy())
    monkeypatch.setattr(pickle, "loads", lambda x, loads=pickle.loads: seen.append(x) or loads(x))
    seen = []
    for name, text in [(".metadata", b"model.bias"), ("__0_0.distcp", b"some text")]:
        data = (tmp_path / name).read_bytes()
        with replaced(tmp_path / name, damaged := data.replace(text, text.upper())):
            with pytest.raises(OSError, match="damaged"):
                load(tmp_path, model)
            assert damaged not in seen and not Spy.unpickled
    load(tmp_path, model)
    assert seen and Spy.unpickled == 1


def test_files_of_another_save_are_refused(saved, tmp_path):
    save(tmp_path / "other", *build(2), extra="two")
    pair = build(0)
    for other, name in itertools.product([tmp_path / "other", RELEASED], os.listdir(saved)):
        with replaced(saved / name, (other / name).read_bytes()), refused(pair, OSError):
            load(saved, *pair)
    (saved / "__0_0.distcp").unlink()
    with refused(pair, OSError, "No such file"):
        load(saved, *pair)


def test_without_its_checksums_it_does_not_pass_for_version_1(saved):
    pair, data = build(0), (saved / ".metadata").read_bytes()
    bare = data.rsplit(b"\n", 3)[0]
    assert pickle.loads(bare).state_dict_metadata
    with replaced(saved / ".metadata", bare), refused(pair, OSError, "cut short"):
        load(saved, *pair)


def test_unreadable_metadata_of_version_1(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    data, huge = (tmp_path / ".metadata").read_bytes(), b"\x80\x04\x8e" + b"\x7f" * 8 + b"."
    cuts = data[:0], data[:100], data[: data.index(b".", 100) + 1], data[:-1]
    for damaged in (*cuts, b"text.", huge, pickle.dumps({})):
        with replaced(tmp_path / ".metadata", damaged), pytest.raises(OSError, match="could not"):
            load(tmp_path, nn.Linear(1, 1))


@pytest.mark.filterwarnings("ignore:.*single process")
def test_versions_and_torchs_own_tools(saved, tmp_path, monkeypatch):
    state = {"format_version": None, "model.plain.weight": torch.empty(5, 2)}
    dcp.load(state, checkpoint_id=saved)
    assert_close(state, {"format_version": 2, "model.plain.weight": build(1)[0].plain.weight})
    dcp.save({"format_version": 3}, checkpoint_id=tmp_path / "bare")
    with monkeypatch.context() as patch:
        patch.setattr(stored, "FORMAT_VERSION", 3)
        save(tmp_path / "summed", model := nn.Linear(1, 1))
    for name in ("bare", "summed"):
        with pytest.raises(ValueError, match="version 3: upgrade"):
            load(tmp_path / name, model)


def test_a_save_that_dies_is_not_complete(tmp_path, monkeypatch):
    def sync(_):
        is_complete.append((tmp_path / ".metadata").exists())
        if (tmp_path / ".metadata.tmp").exists():
            raise OSError("the disk is full")

    is_complete = []
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(os, "fsync", sync)
        save(tmp_path, nn.Linear(9, 9))
    assert is_complete == [False] * 3
    with pytest.raises(FileNotFoundError):
        load(tmp_path, nn.Linear(9, 9))
    save(tmp_path, nn.Linear(1, 1), extra=2)
    assert load(tmp_path, nn.Linear(1, 1)) == 2


def test_a_quantised_table_of_another_width(tmp_path):
    def pair(width):
        model = nn.Sequential(nn.Linear(2, 2), fp.quantize(fp.EmbeddingBag(4, width), 4))
        return model, [fp.optim.Adam(model.parameters(), width)]

    save(tmp_path, *pair(8))
    with refused(narrow := pair(7), ValueError, "'1' does not fit.*width"):
        load(tmp_path, *narrow)


def fail(*_):
    raise ZeroDivisionError("its own")


def test_a_failing_hook_of_an_optimizer_changes_nothing(saved):
    pair, twin, ids = build(0), build(0), T([[10, 99]])
    pair[1][1].register_load_state_dict_post_hook(fail)
    pending = [model.raw(ids).sum() for model, _ in (pair, twin)]
    with refused(pair, ZeroDivisionError):
        load(saved, *pair)
    for (model, optimizers), loss in zip((pair, twin), pending, strict=True):
        loss.backward()
        model.raw(torch.arange(30, 37)[None])  # evicts, which must still reach the optimizer
        optimizers[0].step()
    assert contents(*pair) == contents(*twin)


def test_a_failing_hook_of_the_model_runs_once_and_a_second_load_mends_it(saved):
    pair, calls = build(0), []
    hook = pair[0].raw.register_load_state_dict_pre_hook(lambda *_: calls.append(1) or fail())
    with hook, pytest.raises(ZeroDivisionError):
        load(saved, *pair)
    load(saved, *pair)
    assert calls == [1] and contents(*pair) == contents(*build(1))


def test_what_does_not_fit_changes_nothing(saved):
    kinds = [(0, fp.optim.Adam, "Adam keeps"), (0, torch.optim.SGD, "no SGD")]
    for place, kind, message in [*kinds, (1, torch.optim.Adam, "no Adam")]:
        model, optimizers = pair = build(0)
        optimizers[place] = kind(optimizers[place].param_groups[0]["params"])
        with refused(pair, ValueError, message):
            load(saved, *pair)
    model.last.to("meta")
    with refused((model.first, []), ValueError, "last.weight is on the meta device"):
        load(saved, model)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_our_optimizers_load_into_torchs(tmp_path, name):
    model = nn.Linear(1, 1)
    save(tmp_path, model, getattr(fp.optim, name)(model.parameters(), 0.25))
    load(tmp_path, model, theirs := getattr(torch.optim, name)(model.parameters()))
    assert theirs.param_groups[0]["lr"] == 0.25


def test_hooks_run_once_and_see_what_they_do_in_torch(saved):
    def before(table, state, prefix, *_):
        seen.append(table.weight.clone())
        state[prefix + "weight"] = state[prefix + "weight"] * 2

    (model, _), old, new, seen = build(0), build(0)[0], build(1)[0], []
    model.register_load_state_dict_pre_hook(lambda _, state, *__: seen.append(state["raw.weight"]))
    model.plain.register_load_state_dict_pre_hook(before)
    model.register_load_state_dict_post_hook(lambda x, _: seen.append(x.raw.weight.clone()))
    address = model.raw.weight.data_ptr()
    load(saved, model)
    assert_close(seen, [new.raw.weight, old.plain.weight, new.raw.weight], rtol=0, atol=0)
    assert torch.equal(model.plain.weight, new.plain.weight * 2)
    assert model.raw.weight.data_ptr() == address
    assert contents(pickle.loads(pickle.dumps(model.raw))) == contents(new.raw)  # no hook is left


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shared_and_tied_tables_load_in_any_dtype(tmp_path, dtype):
    def tables(seed):
        torch.manual_seed(seed)
        bag, head, tied = fp.EmbeddingBag(7, 3), nn.Linear(3, 2, bias=False), nn.Embedding(2, 3)
        head.weight = tied.weight
        return nn.Sequential(bag, bag, tied, head, nn.Embedding(9, 3), fp.HashedEmbeddingBag(6, 3))

    save(tmp_path, tables(1))
    model = tables(0).to(dtype)
    load(tmp_path, model)
    assert contents(model) == contents(tables(1).to(dtype))


@contextlib.contextmanager
def tracing(on_line):
    def trace(frame, event, _):
        if event == "line":
            on_line(frame)
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        # Python drops what a finalizer raises.
        return trace if is_ours and frame.f_back.f_code.co_filename != weakref.__file__ else None

    previous, mode = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
        torch.set_grad_enabled(mode)


def lines_of(call):
    """The file of each of the package's lines that the call runs."""
    files = []
    with tracing(lambda frame: files.append(Path(frame.f_code.co_filename).name)):
        call()
        return files


def raising_at(line, error):
    def on_line(_):
        if next(counter) == line:
            raise error

    counter = itertools.count()
    return tracing(on_line)


@SAMPLED
def test_an_interrupt_leaves_all_or_nothing(saved, sampled):
    # Raising on a handler's last line leaves its exception current for the rest of the thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(interrupt_loads, saved, sampled).result()


def interrupt_loads(saved, sampled):
    pair, before, after, outcomes = build(0), contents(*build(0)), contents(*build(1)), set()
    load(saved, *build(0))  # the first also runs imports
    files = lines_of(lambda: load(saved, *pair))
    lines, first = range(len(files)), files.index("_state.py")
    if sampled:  # mostly among the changes
        lines = [*spread(first, 2), *(first + n for n in spread(len(files) - first, 12))]
    errors = itertools.cycle([KeyboardInterrupt, MemoryError])
    for line in lines:
        for error in itertools.islice(errors, 1 if sampled else 2):
            pair = build(0)
            with pytest.raises((error, OSError)), raising_at(line, error):
                load(saved, *pair)
            found = contents(*pair)
            assert found in (before, after), (line, files[line], error)
            assert pickle.dumps(pair[0].plain)  # no hook is left
            outcomes.add(found == after)
    assert outcomes == {False, True}


@scenario()
def test_damage_on_ranks(rank, tmp_path):
    def change(name, data):
        dist.barrier()
        if rank == 0:
            (tmp_path / "a" / name).write_bytes(data)
        dist.barrier()

    save(tmp_path / "a", *build(1, shard))
    save(tmp_path / "b", *build(2, shard))
    pair, name = build(0, shard), "__1_0.distcp"
    data, pieces = (tmp_path / "a" / name).read_bytes(), stored.Stored(tmp_path / "a")._pieces
    unread = next(x for index, x in pieces.items() if index.fqn.endswith("step@1of2"))
    for damaged in ((tmp_path / "b" / name).read_bytes(), flipped(data, 8 * unread.offset + 800)):
        change(name, damaged)
        with refused(pair, OSError, f"rank 1: .*{name} is damaged, or is from another save"):
            load(tmp_path / "a", *pair)
    change(name, data)

    with pytest.MonkeyPatch.context() as patch:
        summed, checksum = [], stored._checksum
        patch.setattr(stored, "_checksum", lambda *x: summed.append(x[1]) or checksum(*x))
        load(tmp_path / "a", *pair)
    assert contents(*pair) == contents(*build(1, shard))
    read = {index.fqn for index, piece in pieces.items() if piece in summed}
    others = {x.rpartition("/")[2] for x in read if x.endswith(f"@{1 - rank}of2")}
    assert others == ({"step@0of2"} if rank else set())

    with pytest.MonkeyPatch.context() as patch:  # as if each rank had a disk of its own
        patch.chdir(tmp_path / "ab"[rank])
        with refused(pair, OSError, "different checkpoints"):
            load(".", *pair)
        with pytest.raises(OSError, match="share the folder"):
            save("local", *pair)
        assert not Path("local", ".metadata").exists()


@scenario()
def test_failures_on_ranks(rank, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    save(tmp_path / "a", *build(1, shard))
    pair = build(0, shard)
    for hook, errors in [
        (fail, [ZeroDivisionError] * 2),
        (interrupt, [RuntimeError, KeyboardInterrupt]),
    ]:
        for holder in pair[1][1], (other := build(0, shard))[0]:
            target = pair if holder is pair[1][1] else other
            check = refused(pair, errors[rank]) if target is pair else pytest.raises(errors[rank])
            with (
                holder.register_load_state_dict_post_hook(hook if rank else lambda *_: None),
                check,
            ):
                load(tmp_path / "a", *target)

    class Waited:
        """A signal that arrives while this rank waits for the other."""

        def __init__(self, work):
            self.work, self.signals = work, [KeyboardInterrupt] * (next(votes) == vote)

        def wait(self):
            self.work.wait()
            if rank and self.signals:
                raise self.signals.pop()

    for vote in range(2):  # either comes when all has been checked
        pair, expected = build(0, shard), contents(*build(1, shard))
        votes, reduce, raised = itertools.count(), dist.all_reduce, None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "all_reduce", lambda *x, f=reduce, **y: Waited(f(*x, **y)))
            try:
                load(tmp_path / "a", *pair)
            except (KeyboardInterrupt, RuntimeError) as error:
                raised = type(error)
        assert raised is (KeyboardInterrupt if rank else [RuntimeError, None][vote])
        assert contents(*pair) == expected


@scenario()
def test_replicas_on_ranks(rank, tmp_path):
    def replicas():
        model, optimizers = build(0)
        del model["raw"]
        model.update({"theirs": nn.Embedding(2, 2), "norm": nn.BatchNorm1d(2)})
        optimizers[0] = fp.optim.Adagrad(model.plain.parameters())
        optimizers[0].step()
        return model, optimizers

    for entry, change in {
        "model.plain.weight": lambda model, _: model.plain.weight.data[-1, -1].add_(1e-6),
        "model.theirs.weight": lambda model, _: model.theirs.weight.data.neg_(),
        "model.served.ids": lambda model, _: model.served.ids[-1].add_(1),
        "optimizer.0.plain.weight differs": lambda model, x: x.state[model.plain.weight][
            "sum"
        ].add_(1),
    }.items():
        model, optimizers = replicas()
        if rank:
            change(model, optimizers[0])
        with pytest.raises(ValueError, match=f"{entry}.* between ranks 0 and 1.*average_gradients"):
            save(tmp_path / "differing", model, optimizers)
        assert not (tmp_path / "differing").exists()

    model, optimizers = replicas()
    expected = contents(model, optimizers)
    if rank:  # the first rank steps for all
        optimizers[0].state.clear()
    save(tmp_path / "one state", model, optimizers)
    load(tmp_path / "one state", model, optimizers)
    assert contents(model, optimizers) == expected

    model, optimizers = replicas()
    model.norm(torch.randn(4, 2) + rank)
    model.last.notes["note"], optimizers[1].param_groups[0]["lr"] = rank, 1 + rank
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save(tmp_path / "buffers", model, optimizers, extra=rank)
    first = [contents(model, optimizers)]
    dist.broadcast_object_list(first)
    assert load(tmp_path / "buffers", model, optimizers) == 0
    assert [contents(model, optimizers)] == first

    model.plain.max_norm = 0.1
    model.plain(T([[rank]]))
    model.first.bias.data += rank
    with pytest.warns(UserWarning, match="first.bias.*plain.weight.*first rank's"):
        save(tmp_path / "drifted", model)
    first = [contents(model)]
    dist.broadcast_object_list(first)
    load(tmp_path / "drifted", model)
    assert [contents(model)] == first


@scenario()
def test_fully_sharded_on_ranks(rank, tmp_path):
    from torch.distributed.fsdp import fully_shard

    def pair(seed, wrap):
        torch.manual_seed(seed)
        model = wrap(nn.Sequential(fp.EmbeddingBag(5, 3), nn.Linear(3, 1)))
        optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
        model(T([[0, 4]])).sum().backward()
        optimizer.step()
        return model, optimizer

    def whole(model, optimizer):
        found = [*model.parameters(), *(x["momentum_buffer"] for x in optimizer.state.values())]
        return [(x.full_tensor() if hasattr(x, "full_tensor") else x).tolist() for x in found]

    wrap = functools.partial(fully_shard, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    save(tmp_path / "fsdp", *(source := pair(1, wrap)))
    for target in (pair(0, wrap), pair(0, lambda model: model)):
        load(tmp_path / "fsdp", *target)
        assert whole(*target) == whole(*source)
