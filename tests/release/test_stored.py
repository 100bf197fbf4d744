"""What users stored with a release opens whole, and goes on to the results that it recorded."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from torch.testing import assert_close

import fused_pool as fp
from release import programs
from release.programs import LATER_STEPS, run

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/stored.pt"))

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def stored(release):
    return torch.load(release / "stored.pt", weights_only=False)


def each_of(kind):
    """Every release, with each sample of this kind that it could store."""
    pairs = [(release, name) for release in RELEASES for name in stored(release).get(kind, ())]
    ids = [f"{release.name}-{name}" for release, name in pairs]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=ids)


def loaded(data, weights_only=True):
    return torch.load(io.BytesIO(data), weights_only=weights_only)


def assert_recorded(results, expected):
    """Tight enough that bfloat16 must have been rounded the same way."""
    assert_close(results, expected, rtol=1e-4, atol=1e-5)


def load_states(record, model, optimizer):
    for target, state in zip((model, optimizer), loaded(record["state dicts"]), strict=False):
        target.load_state_dict(state)
    return model, optimizer


def unpickled(record, weights_only=False):
    return loaded(record["pickle"], weights_only)


@each_of("models")
def test_state_dicts(release, name, isa):
    record = stored(release)["models"][name]
    torch.manual_seed(1)
    pair = load_states(record, *programs.build(name))
    assert_recorded(run(name, *pair, LATER_STEPS), record["results"])


@each_of("models")
def test_pickled_models_and_optimizers(release, name):
    record = stored(release)["models"][name]
    pair = unpickled(record)
    again = pickle.loads(pickle.dumps(pair))
    assert list(map(type, pair)) == list(map(type, programs.build(name)))
    assert ("backend='torch'" in repr(pair[0])) is (name == "named back end")
    for each in (pair, again):
        assert_recorded(run(name, *each, LATER_STEPS), record["results"])


@every_release
def test_pickle_loads_with_weights_only_once_its_class_is_allowed(release):
    record = stored(release)["models"]["8 bits"]
    with torch.serialization.safe_globals([fp.QuantizedEmbeddingBag]):
        assert_recorded(run("8 bits", *unpickled(record, True), LATER_STEPS), record["results"])


@every_release
def test_pickled_functions_and_classes(release):
    values = pickle.loads(stored(release)["names"])
    assert values and values.items() <= programs.public_values().items()


@every_release
def test_fx_graph(release):
    record = stored(release)["traced"]
    graph = pickle.loads(record["pickle"])
    assert_recorded(programs.run_graph("momentum", graph), record["results"])


@each_of("exported")
def test_exported_programs(release, name):
    record = stored(release)["exported"][name]
    graph = torch.export.load(io.BytesIO(record["program"])).module()
    assert_recorded(programs.run_graph(name, graph), record["results"])


def _resume(rank, world, release):
    record, steps = stored(release)["ranks"][rank], [step + rank for step in LATER_STEPS]
    from_checkpoint = programs.build_sharded()
    assert fp.distributed.load(release / "checkpoint", *from_checkpoint) == {"step": 3}
    from_states = load_states(record, *programs.build_sharded())
    for pair in (from_checkpoint, from_states, unpickled(record)):
        assert_recorded(run("collection", *pair, steps), record["results"])
    if "whole" in record:
        fp.distributed.load(release / "whole-model", *(pair := programs.build_whole_model()))
        assert_recorded(run("whole", *pair, steps), record["whole"])


@every_release
def test_two_ranks_resume(release):
    on_ranks(2, _resume, release)


@every_release
def test_checkpoint_of_two_ranks_serves_in_one_process(release):
    model = programs.collection(programs.SHARDED_CAPACITY)
    fp.distributed.load(release / "checkpoint", model)
    served = programs.served("collection", model.eval())
    assert_recorded(served, stored(release)["ranks"][0]["served"])


@each_of("published")
def test_changes(release, name):
    record, server = stored(release)["published"][name], programs.server(*name)
    subscriber = fp.sync.Subscriber(server)
    assert all(map(subscriber.apply, loaded(record["changes"])))
    for model in server, unpickled(record):
        assert_recorded(programs.served(name[0], model), record["served"])


@pytest.mark.parametrize("release", [x for x in RELEASES if "published" in stored(x)])
def test_changes_of_two_ranks(release):
    ranks, server = stored(release)["ranks"], programs.collection(programs.SHARDED_CAPACITY).eval()
    subscriber = fp.sync.Subscriber(server)
    for both in zip(*(loaded(rank["changes"]) for rank in ranks), strict=True):
        assert list(map(subscriber.apply, both)) == [False, True]
    assert_recorded(programs.served("collection", server), ranks[0]["served"])
