"""Writes all that a user may store with a release, and the results of going on from there.

Run it once for each release, with that release and the oldest torch installed, since torch does not
read what its later releases wrote. A folder never changes afterwards.

    PYTHONPATH=tests python -m release.record tests/release/COMMIT
"""

import io
import json
import os
import pickle
import sys
from pathlib import Path

import torch
from ranks import on_ranks
from torch import nn

import fused_pool as fp
from release import programs
from release.programs import LATER_STEPS, QUANTISED, STORED_STEPS, TRAINED, run


def _trained(name):
    source, bits = QUANTISED.get(name, (name, None))
    torch.manual_seed(0)
    model, optimizer = programs.build(source)
    run(name, model, optimizer, STORED_STEPS)
    if bits:
        model, optimizer = fp.quantize(model, bits, embeddings=True), None
        run(name, model, None, STORED_STEPS)  # so that the pickle has what a call leaves behind
    return model, optimizer


def _stored(model, optimizer):
    """The state dicts and the whole objects, each as torch.save writes them."""
    states = [x.state_dict() for x in (model, optimizer) if x is not None]
    return {"state dicts": _saved(states), "pickle": _saved((model, optimizer))}


def _exported(name):
    program = torch.export.export(_trained(name)[0].eval(), (programs.batch(name, 0),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    torch.export.save(program, file := io.BytesIO())
    return {"program": file.getvalue(), "results": programs.run_graph(name, program.module())}


def _traced():
    graph = torch.fx.symbolic_trace(nn.Sequential(_trained("momentum")[0], nn.Tanh()))
    return {"pickle": pickle.dumps(graph), "results": programs.run_graph("momentum", graph)}


def _saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _published(name, bits):
    """The whole model and then the changes of each step, and what a server makes of them."""
    torch.manual_seed(0)
    (model, optimizer), server = programs.build(name), programs.server(name, bits)
    publisher = fp.sync.Publisher(model, bits=bits, embeddings=True)
    subscriber, changes = fp.sync.Subscriber(server), []
    for step in range(LATER_STEPS.stop):
        run(name, model, optimizer, [step])
        changes.append(publisher.changes())
        subscriber.apply(changes[-1])
    record = {"changes": _saved(changes), "pickle": _saved(server)}
    return record | {"served": programs.served(name, server)}


def _whole_model(rank):
    model, optimizer = programs.build_whole_model()
    run("whole", model, optimizer, [step + rank for step in STORED_STEPS])
    fp.distributed.save("whole-model", model, optimizer)
    return run("whole", model, optimizer, [step + rank for step in LATER_STEPS])


def _sharded(rank, world, folder):
    os.chdir(folder)  # the checkpoint notes its path
    model, optimizer = programs.build_sharded()
    publisher, changes = fp.sync.Publisher(model), []
    for step in STORED_STEPS:
        run("collection", model, optimizer, [step + rank])
        changes.append(publisher.changes())
    fp.distributed.save("checkpoint", model, optimizer, extra={"step": len(STORED_STEPS)})
    record = _stored(model, optimizer) | {"changes": _saved(changes), "whole": _whole_model(rank)}
    record["served"] = programs.served("collection", model.eval())
    later = [step + rank for step in LATER_STEPS]
    return record | {"results": run("collection", model.train(), optimizer, later)}


def record(folder):
    folder.mkdir()
    models = {}
    for name in (*TRAINED, *QUANTISED):
        model, optimizer = _trained(name)
        models[name] = _stored(model, optimizer)
        models[name]["results"] = run(name, model, optimizer, LATER_STEPS)
    values = {k: v for k, v in programs.public_values().items() if ".testing." not in k}
    stored = {
        "models": models,
        "exported": {name: _exported(name) for name in programs.EXPORTED},
        "traced": _traced(),
        "published": {pair: _published(*pair) for pair in programs.PUBLISHED},
        "ranks": on_ranks(2, _sharded, folder),
        "names": pickle.dumps(values),
    }
    torch.save(stored, folder / "stored.pt")
    lines = (f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in programs.interface().items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.txt").write_text("\n".join(programs.schemas()) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
