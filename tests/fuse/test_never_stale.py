"""Whoever reads a table whose rows are behind, or its state, gets what torch would have there."""

import copy
import gc
import io
import multiprocessing
import pickle
import sys
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from devices import DEVICE, HAS_GPU
from fused_programs import READS, WRITES
from helpers import run_python
from streams import busy_side_stream, capture, watching
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing import assert_close
from twins import ROWS, WIDTH, Net, Twins, adam, ids_at, is_behind, plain_step

import fused_pool as fp
from fused_pool._fuse import idle

pytestmark = [
    pytest.mark.usefixtures("any_size", "one_thread"),
    pytest.mark.filterwarnings("error:.*speed-up"),
]
PLACES = {
    "weight": lambda model, optimizer: model.table.weight,
    "state": lambda model, optimizer: optimizer.state[model.table.weight]["exp_avg"],
}


@pytest.fixture(autouse=True)
def _old_rows(monkeypatch):
    monkeypatch.setattr(idle, "oldest_age", lambda table: 100)


def on_both(twins, action):
    return [action(*side) for side in twins.sides]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reader", READS)
def test_readers(reader, place):
    twins = Twins().lag()

    def read(*side):
        x = PLACES[place](*side)
        return READS[reader](nn.Parameter(x) if (reader, place) == ("script", "state") else x)

    ours, torchs = on_both(twins, read)
    assert type(ours) is type(torchs) or ours.requires_grad
    assert_close(ours, torchs)
    twins.train(3, looks=False)  # through which an alias must follow
    assert_close(ours, torchs)
    del ours
    twins.lag().check()


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("writer", WRITES)
def test_writers(writer, place, monkeypatch):
    monkeypatch.setattr("fused_programs.ROWS", ROWS)
    twins = Twins().lag()
    with torch.no_grad():
        on_both(twins, lambda *side: WRITES[writer](PLACES[place](*side)))
    twins.lag().check()


def test_kept_state_dicts_follow_and_cost_no_sweep():
    twins = Twins().train(1)
    kept = on_both(twins, lambda *side: [side[0].state_dict(), side[1].state_dict()["state"]])
    for look in pickle.dumps, copy.deepcopy, lambda x: x[0]["table.weight"].numpy():
        twins.lag()
        assert b"fused_pool" not in pickle.dumps(look(kept[0]))
        assert_close(*kept)
    on_both(twins.lag(), lambda model, _: model.table.weight.data.mul_(2))
    assert_close(*kept)
    assert type(twins.lag().optimizer.state_dict()["state"][0]["exp_avg"]) is torch.Tensor


ALIASES = {
    "view": (lambda x: x.detach()[1:], id, "a view"),
    "array": (lambda x: x.detach().numpy(), id, "an array"),
    "storage": (lambda x: x.untyped_storage(), lambda x: torch.ones(0).double().set_(x), "storage"),
    "capsule": (torch.to_dlpack, torch.from_dlpack, "native code"),
    "shared": (lambda x: x.share_memory_().data_ptr() and x, id, "shared"),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ALIASES)
def test_any_other_alias_means_sweeps_for_as_long_as_it_lives(kind, place):
    take, read, words = ALIASES[kind]
    twins = Twins().train(1)
    aliases = on_both(twins, lambda *side: take(PLACES[place](*side)))
    assert not is_behind(twins.train(4, looks=False).weight)
    assert "a step costs one pass over all 40 rows, because" in str(twins.fusion)
    assert words in str(twins.fusion)
    assert_close(*(aliases if read is id else map(read, aliases)))
    del aliases
    if kind != "shared":
        assert "but in 4 of 8 steps one pass" in str(twins.lag().fusion)


@pytest.mark.parametrize("use", ["compile", "export", "trace", "assign"])
def test_a_watched_alias_is_plain_to_whoever_asks(use):
    torch.compiler.reset()
    twins, user, x = Twins(), nn.Linear(WIDTH, ROWS, bias=False), torch.ones(1, WIDTH).double()
    del user.weight
    user.register_buffer("weight", twins.weight.detach())
    twins.lag()
    if use == "compile":
        user = torch.compile(user, backend="aot_eager", fullgraph=True)
    elif use == "export":
        user = torch.export.export(user, (x,), strict=True).module()
    elif use == "trace" and hasattr(torch.jit, "trace"):
        user = torch.jit.trace(user, x)
    else:
        kept, user = {"weight": user.weight}, nn.Linear(WIDTH, ROWS, bias=False)
        user.load_state_dict(kept, assign=True)
        assert type(user.weight) is nn.Parameter
    for _ in range(2):
        assert_close(user(x), x @ twins.torchs.table.weight.T)
        twins.train(3, looks=False)


def test_memory_that_is_another_librarys_is_swept():
    array = torch.randn(ROWS, WIDTH).double().numpy().copy()
    twins = Twins(Net(nn.Embedding.from_pretrained(torch.from_numpy(array), freeze=False)).double())
    assert "another library's" in str(twins.train(4, looks=False).fusion)
    assert_close(torch.from_numpy(array), twins.torchs.table.weight.detach())


def test_bare_memory_is_refused_and_never_stale():
    twins = Twins().lag()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.to_dlpack(twins.weight)  # which asks neither the subclass nor an operator
    assert_close(torch.from_dlpack(twins.weight.detach()), twins.torchs.table.weight.detach())


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_is_exported(is_early):
    model = nn.Sequential(nn.Embedding(ROWS, WIDTH)).double()
    twins = Twins(Net(model, lambda table, ids: table(ids)).double())
    model.weight, ids = model[0].weight, torch.arange(ROWS)
    ways = [
        (partial(torch.export.export, args=(ids,), strict=x), torch.export) for x in (False, True)
    ]
    if hasattr(torch.jit, "script"):
        ways += [(torch.jit.script, torch.jit), (lambda x: torch.jit.trace(x, ids), torch.jit)]
    for make, home in ways:
        twins.lag()
        made = make(model)
        twins.train(3 * is_early, looks=False)
        home.save(made, file := io.BytesIO())
        loaded = home.load(io.BytesIO(file.getvalue()))
        assert_close(
            (loaded.module() if home is torch.export else loaded)(ids), twins.torchs.table(ids)
        )
        del made
        gc.collect()


def test_our_tools_and_torchs():
    twins = Twins(Net()).lag()
    publisher, server = fp.sync.Publisher(twins.ours), Net()
    subscriber = fp.sync.Subscriber(server)
    for _ in range(3):
        twins.lag()
        subscriber.apply(publisher.changes())
        assert_close(server.state_dict(), twins.torchs.state_dict())
    ours, torchs = on_both(twins.lag(), get_state_dict)
    assert_close((ours[0], ours[1]["state"]), (torchs[0], torchs[1]["state"]))
    ours, torchs = on_both(twins.lag(), lambda *side: copy.deepcopy(side))
    assert_close(ours[1].state_dict()["state"], torchs[1].state_dict()["state"])
    ours, torchs = on_both(twins.lag(), lambda model, _: fp.quantize(model, embeddings=True))
    assert_close(ours.table(ids_at(0)), torchs.table(ids_at(0)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("how", ["remove", "forget", "load", "clear", "cast", "swap", "swap state"])
def test_what_ends_a_lag(how):
    twins = Twins().train(2)
    saved = copy.deepcopy(twins.twin_optimizer.state_dict())
    states = on_both(twins.lag(), PLACES["state"])
    if how == "remove":
        twins.fusion.remove()
        assert type(states[0]) is torch.Tensor
    elif how == "forget":
        twins.optimizer, twins.twin_optimizer = on_both(twins, lambda x, _: adam(x.parameters()))
        twins.sides = (twins.ours, twins.optimizer), (twins.torchs, twins.twin_optimizer)
    elif how == "load":
        on_both(twins, lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(saved)))
    elif how == "clear":
        on_both(twins, lambda _, optimizer: optimizer.state.clear())
    elif how == "cast":
        on_both(twins, lambda model, _: model.float().double())
    elif how == "swap state":
        new = [torch.zeros(ROWS, WIDTH).double() for _ in states]
        for pair in zip(states, new, strict=True):
            torch.utils.swap_tensors(*pair)
        states += new
    else:
        new = [nn.Parameter(torch.ones(ROWS, WIDTH).double()) for _ in twins.sides]
        on_both(twins, lambda _, optimizer: optimizer.zero_grad())
        for other, (model, _) in zip(new, twins.sides, strict=True):
            torch.utils.swap_tensors(model.table.weight, other)
        states += new
    twins.train(4, looks=False).check()
    assert_close(states[::2], states[1::2])


def test_a_forked_worker():
    twins, context = Twins().lag(), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def work():
        seen = [place(*twins.sides[0]).tolist() for place in PLACES.values()]
        theirs.send([*seen, twins.lag().weight.tolist(), twins.torchs.table.weight.tolist()])

    (worker := context.Process(target=work)).start()
    assert ours.poll(60)
    *seen, later, expected = ours.recv()
    worker.join()
    assert_close(seen, [place(*twins.sides[1]).tolist() for place in PLACES.values()])
    assert_close(later, expected)
    twins.lag().check()


READERS = [
    lambda model, _: model.table(torch.arange(ROWS)),
    lambda model, _: model.table.weight.clone(),
    lambda model, _: torch.from_numpy(model.table.weight.detach().numpy().copy()),
    lambda model, _: pickle.loads(pickle.dumps(model.table.weight)),
    lambda *side: PLACES["state"](*side).clone(),
]


def test_other_threads_read_what_some_step_of_their_time_has_left():
    twins, steps = Twins().train(1), 300
    history, seen, taken = [], [], [0]
    for step in range(steps + 1):
        history.append([read(*twins.sides[1]).detach() for read in READERS])
        if step < steps:
            plain_step(*twins.sides[1], ids_at(step))

    def keep_reading(numbers, pause):
        while not done.wait(pause):
            for number in numbers:
                first, rows = taken[0], READERS[number](*twins.sides[0]).detach()
                seen.append((number, first, rows, taken[0]))

    done, interval = threading.Event(), sys.getswitchinterval()
    work = ([0], 0), ([0], 1e-4), ([1, 2], 0.01), ([3], 0.013), ([4], 0.017)
    threads = [threading.Thread(target=keep_reading, args=x) for x in work]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for step in range(steps):
            plain_step(*twins.sides[0], ids_at(step))
            taken[0] += 1
        assert all(x.is_alive() for x in threads)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join()
    twins.check()
    assert {x[0] for x in seen} == set(range(len(READERS)))
    for number, first, rows, last in seen[:: len(seen) // 2000 + 1]:
        candidates = torch.stack([x[number] for x in history[first : last + 2]])
        assert torch.isclose(candidates, rows, rtol=1e-7, atol=1e-7).any(0).all()


@pytest.mark.parametrize("kind", [nn.Embedding, fp.Embedding])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_keeps_its_gain_through_evaluation(backend, kind):
    torch.compiler.reset()
    twins = Twins(Net(kind(ROWS, WIDTH)).double())
    twins.ours.compile(backend=backend)
    scores = torch.compile(lambda model: model.table.weight @ model.layer.weight.T, backend=backend)
    for stance in "default", "default", "fail_on_recompile":
        with torch.compiler.set_stance(stance):
            twins.lag()
            with torch.no_grad():
                assert_close(*on_both(twins, lambda model, _: model(ids_at(0))))
                assert_close(
                    scores(twins.ours), twins.torchs.table.weight @ twins.torchs.layer.weight.T
                )
    twins.lag().check()


def test_a_compiled_step_keeps_it_too():
    torch.compiler.reset()
    twins, step = Twins(Net()), torch.compile(plain_step, backend="aot_eager")
    twins.lag(4, lambda model, *rest: (step if model is twins.ours else plain_step)(model, *rest))
    twins.check()


def test_a_graph_that_was_compiled_whole_means_sweeps():
    torch.compiler.reset()
    twins, ids = Twins().lag(), torch.arange(ROWS)
    look = torch.compile(twins.ours.table, backend="inductor", fullgraph=True)
    for stance in "default", "fail_on_recompile":
        with torch.no_grad(), torch.compiler.set_stance(stance):
            assert_close(look(ids), twins.torchs.table(ids))
        twins.train(3, looks=False)
    assert "torch.compile reads it" in str(twins.fusion)


def test_a_state_that_is_new_at_every_step_is_told_of():
    def step(model, optimizer, ids):
        loss = plain_step(model, optimizer, ids)
        optimizer.state[model.table.weight]["exp_avg"] = torch.zeros(ROWS, WIDTH).double()
        return loss

    twins = Twins().train(4, step, looks=False)
    assert "costs one pass over all 40 rows, because its state is new" in str(twins.fusion)


def test_an_operator_in_one_thread_and_a_lookup_in_another_do_not_deadlock():
    """The operator is a long one: a loop of short ones would keep the GIL from the lookups."""
    code = """
        import faulthandler, sys, threading, time, torch, fused_pool as fp
        faulthandler.dump_traceback_later(100, exit=True)
        model, ids, done = torch.nn.Embedding(2**19, 1), torch.tensor([1]), []
        fp.fuse(model, optimizer := torch.optim.Adam(model.parameters()))
        def read():
            while not done:
                model.weight.sum()
        sys.setswitchinterval(1e-5)
        (thread := threading.Thread(target=read)).start()
        end = time.monotonic() + 3
        while time.monotonic() < end:
            model(ids)
        done.append(True)
        thread.join()
    """
    run_python(code=code)


def test_reading_it_all_at_every_step_costs_one_pass_and_names_the_line():
    def step(model, optimizer, ids):
        assert not is_behind(model.table.weight)
        return plain_step(model, optimizer, ids) + PLACES[place](model, optimizer).detach().sum()

    line = step.__code__.co_firstlineno + 2
    for place in PLACES:  # noqa: B007
        twins = Twins().train(5, step, looks=False)
        assert str(twins.fusion).endswith(
            f"40 rows, because all of it or its state is used between steps ({__file__}:{line})"
        )


@pytest.mark.parametrize(
    ("make", "dtype", "words"),
    [
        (partial(optim.Adam, weight_decay=0.1), torch.float64, "weight decay in its gradient"),
        (partial(optim.RMSprop, weight_decay=0.1), torch.float64, "weight decay in its gradient"),
        (partial(optim.Adagrad, weight_decay=0.1), torch.float64, "weight decay in its gradient"),
        (partial(optim.Adam, eps=0), torch.float64, "these settings"),
        (fp.optim.FTRL, torch.float64, "this rule"),
        (fp.optim.Adam, torch.bfloat16, "half precision"),
    ],
)
def test_what_has_no_closed_form_is_swept_and_says_so(make, dtype, words):
    fusion = fp.fuse(model := Net().to(dtype), optimizer := make(model.parameters()))
    for step in range(4):
        assert "one pass over all 40 rows, because" in str(fusion) and words in str(fusion)
        plain_step(model, optimizer, ids_at(step))
        assert not is_behind(model.table.weight)


@pytest.mark.gpu
@pytest.mark.parametrize("home", [optim, fp.optim])
def test_on_triton_it_adds_no_wait(home, triton):
    (model := Net().to(DEVICE)).layer.requires_grad_(False)
    fp.fuse(model, optimizer := home.AdamW(model.parameters()))
    batches = [ids_at(step, DEVICE) for step in range(5)]
    for _ in range(2):  # the watcher keeps aliases, so the rows must already be behind
        plain_step(model, optimizer, batches.pop())
    with watching(optimizer if home is fp.optim else None) as seen:
        for ids in batches:
            plain_step(model, optimizer, ids)
        assert is_behind(model.table.weight)
        model.table.weight.sum()
    counts = 0 if HAS_GPU or home is fp.optim else len(batches)  # which are on the host
    assert len(seen.waits) == counts and "_catch_up" in seen.work


@pytest.mark.gpu
@pytest.mark.parametrize("ours", [False, True])
def test_a_captured_lookup_never_replays_stale_rows(ours, triton):
    table = fp.EmbeddingBag(ROWS, WIDTH) if ours else None
    twins, ids = Twins(Net(table).to(DEVICE)), torch.arange(ROWS, device=DEVICE)[:, None]
    # The CPU's stand-in for a graph has no other stream, on which to catch up while it records.
    twins.lag() if HAS_GPU else twins.train(1)
    with torch.no_grad(), fp.deferred_checks():
        twins.ours.table(ids[:1])
        out, replay = capture(lambda: twins.ours.table(ids))
    for _ in range(2):
        replay()
        assert_close(out, twins.torchs.table(ids))
        twins.train(3, looks=False)
    assert "a CUDA graph reads it" in str(twins.fusion)
    twins.fusion.remove()
    twins.fusion = fp.fuse(twins.ours, twins.optimizer)
    assert not is_behind(twins.train(4, looks=False).weight)


@pytest.mark.gpu
def test_lookups_on_another_stream(triton):
    twins, ids = Twins(Net().to(DEVICE)).lag(), torch.arange(ROWS, device=DEVICE)
    with busy_side_stream():
        first = twins.ours.table(ids)
    second = twins.ours.table(ids)
    if HAS_GPU:
        torch.cuda.synchronize()
    assert_close((first, second), (twins.torchs.table(ids),) * 2)
    with busy_side_stream():  # which, unlike the default one, could be captured
        assert is_behind(twins.train(3, looks=False).weight) != HAS_GPU
        twins.check()


@pytest.mark.gpu
@pytest.mark.parametrize("capturable", [False, True])
def test_steps_that_the_device_counts_or_may_skip_are_swept(capturable, triton):
    twins = Twins(Net().to(DEVICE), partial(fp.optim.AdamW, capturable=capturable))
    with nullcontext() if capturable else fp.deferred_checks():
        assert not is_behind(twins.train(4, looks=False).weight)
    assert "counted or checked on the GPU" in str(twins.fusion)
    twins.check()
