"""Memory-mapped tables and exported models."""

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import MODES, T, random_bags, run_python
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fused_pool as fp


def mapped_from(tensor, path):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("kind", ["torch", "safetensors", "numpy"])
def test_served_from_the_file(tmp_path, kind, bits):
    def make(**options):
        bag = fp.EmbeddingBag(500, 6, **options)
        return fp.quantize(bag, bits) if bits else bag

    bag, path, ids = make(), tmp_path / "table.npy", torch.randint(500, (9, 4))
    if kind == "numpy":
        np.save(path, bag.state_dict()["weight"].numpy())
        array = np.load(path, mmap_mode="r")
        served = (
            fp.QuantizedEmbeddingBag(array, bits)
            if bits
            else fp.EmbeddingBag.from_pretrained(array)
        )
    else:
        (torch.save if kind == "torch" else safetensors.torch.save_file)(bag.state_dict(), path)
        path.chmod(0o400)
        state = (
            torch.load(path, mmap=True) if kind == "torch" else safetensors.torch.load_file(path)
        )
        served = make(device="meta")
        served.load_state_dict(state, assign=True)
    assert torch.equal(served(ids), bag(ids))
    assert mapped_from(served.state_dict()["weight"], path)


@pytest.mark.parametrize("options", [{"freeze": False}, {"max_norm": 1.0}])
def test_read_only_table_is_never_written(options):
    with pytest.raises(ValueError, match="read-only"):
        fp.EmbeddingBag.from_pretrained(np.broadcast_to(np.ones(2), (2, 2)), **options)


def test_large_mapped_table_stays_on_disk(tmp_path):
    code = f"""
        import resource, numpy, torch, fused_pool as fp
        with open({str(tmp_path / "table")!r}, "w") as file:
            file.truncate(10 * 2**30)
        array = numpy.memmap(file.name, numpy.float32, "r").reshape(-1, 64)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        assert not fp.EmbeddingBag.from_pretrained(array)(torch.randint(len(array), (4, 8))).any()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 * 1024
    """
    run_python(code=code)


class Model(nn.Module):
    """Every kind of table, mode and dense form."""

    def __init__(self):
        super().__init__()
        tables = {mode: fp.EmbeddingBag(30, 5, mode=mode, padding_idx=2) for mode in MODES}
        tables["raw"] = fp.HashedEmbeddingBag(40, 3, padding_idx=3)
        tables["raw"](torch.randperm(30)[None, :20])
        tables["small"] = fp.quantize(fp.EmbeddingBag(30, 7, mode="max"), 4)
        self.tables = fp.EmbeddingBagCollection(tables)
        self.bag = fp.EmbeddingBag(30, 4, mode="mean")
        self.packed = fp.quantize(fp.EmbeddingBag(30, 3, mode="sqrtn", padding_idx=1), 8)
        self.packed_raw = fp.quantize(tables["raw"])
        self.eval()

    def forward(self, ids, offsets, weights, padded, lengths):
        features = dict.fromkeys(self.tables.columns, (ids, offsets))
        parts = [
            self.tables({**features, "sqrtn": (ids, offsets, weights), "sum": padded}),
            self.bag(ids, offsets[:-1], weights),
            self.bag(padded, lengths=lengths),
            self.packed(ids, None, weights, lengths=offsets[1:] - offsets[:-1]),
            self.packed_raw(padded),
            fp.embedding_seq_pool(torch.stack([ids, 29 - ids], 1), self.bag.weight, offsets),
        ]
        return torch.cat(parts, 1)


def inputs(lengths, width=3):
    ids, offsets = random_bags(lengths, 30)
    padded = torch.randint(30, (len(lengths), width))
    return ids, offsets, torch.rand(len(ids)), padded, torch.randint(width + 1, (len(lengths),))


EXAMPLE = [3, 2, 4, 4]
BATCHES = [[0, 9, 0, 1, 40, 0], [0, 0], [1], [5] * 50]
FREE = Dim.DYNAMIC
SHAPES = ({0: FREE}, {0: FREE}, {0: FREE}, {0: FREE, 1: FREE}, {0: FREE})


@pytest.mark.parametrize("compiled", [False, True])
def test_exported_model_in_a_fresh_process(tmp_path, compiled):
    model, path = Model(), str(tmp_path / "model.pt2")
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # for a batch of one
        program = torch.export.export(model, inputs(EXAMPLE), dynamic_shapes=SHAPES)
    if compiled:
        quick = {"aot_inductor.compile_wrapper_opt_level": "O0", "cpp.vec_isa_ok": True}
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=quick)
    else:
        torch.export.save(program, path)
    batches = [inputs(lengths, 7) for lengths in BATCHES]
    torch.save([(batch, model(*batch)) for batch in batches], tmp_path / "cases")
    load = (
        "torch._inductor.aoti_load_package({!r})"
        if compiled
        else "torch.export.load({!r}).module()"
    )
    code = f"""
        import fused_pool, pytest, torch, torch._inductor.codecache
        model = {load.format(path)}
        for batch, expected in torch.load({str(tmp_path / "cases")!r}):
            torch.testing.assert_close(model(*batch), expected)
        with pytest.raises((IndexError, RuntimeError)):
            model(batch[0] + 30, *batch[1:])
    """
    run_python(code=code)


def test_onnx(tmp_path):
    model, path = Model(), str(tmp_path / "model.onnx")
    model.tables.embedding_bags["max"].weight.data[2:4, 0] = (
        torch.nan
    )  # the padding row, and a real one
    torch.onnx.export(model, inputs(EXAMPLE), path, dynamic_shapes=SHAPES, verbose=False)
    graph = onnx.load(path)
    assert not graph.functions
    assert not [x for x in graph.graph.node if x.domain or x.op_type in ("Loop", "Scan")]
    session = onnxruntime.InferenceSession(path)

    def run(batch):
        feed = {x.name: value.numpy() for x, value in zip(session.get_inputs(), batch, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    for lengths in BATCHES:
        batch = inputs(lengths, 7)
        assert_close(run(batch), model(*batch), equal_nan=True)
    ids, offsets, *rest = inputs([1, 1])
    for bad in [(T([0, -1]), offsets), (T([0, 30]), offsets), (ids, T([0, 2, 1]))]:
        with pytest.raises(Exception, match="out of"):
            run((*bad, *rest))


class Gather(OpRun):
    """As in onnxruntime's CUDA provider, which reads zeros at an index that is out of range."""

    def _run(self, data, index, axis=0):
        rows = np.insert(data, size := data.shape[axis], 0, axis)
        places = np.where((-size <= index) & (index < size), index % size, size)
        return (np.asarray(rows.take(places, axis)),)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_onnx_gives_nan_where_bad_input_does_not_fail(tmp_path, mode):
    bag, path = fp.EmbeddingBag(4, 2, mode=mode).eval(), str(tmp_path / "model.onnx")
    torch.onnx.export(bag, good := (T([0, 3, 1]), T([0, 2])), path, verbose=False)
    runtime = ReferenceEvaluator(path, new_ops=[Gather])

    def run(*batch):
        feed = {name: x.numpy() for name, x in zip(runtime.input_names, batch, strict=True)}
        return torch.from_numpy(runtime.run(None, feed)[0])

    assert_close(run(*good), bag(*good))
    for bad in [(T([0, 4, 1]), good[1]), (T([0, -1, 1]), good[1]), (good[0], T([1, 2]))]:
        assert run(*bad).isnan().all()


@pytest.mark.parametrize("kind", ["plain", "quantised", "hashed"])
def test_onnx_of_unpooled_tables(tmp_path, kind):
    ids, path = torch.randint(9, (3, 4)), tmp_path / "model.onnx"
    table = fp.HashedEmbedding(9, 6) if kind == "hashed" else fp.Embedding(9, 6, padding_idx=2)
    table(ids[0])
    nn.init.normal_(table.weight)
    table.weight.data[:, 0] = -0.0
    model = nn.Sequential(fp.quantize(table, 4, embeddings=True) if kind == "quantised" else table)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    torch.onnx.export(model.eval(), (ids,), path, dynamic_shapes=shapes, verbose=False)
    session, ids = onnxruntime.InferenceSession(path), torch.arange(10).view(2, 5) % 9
    (out,) = session.run(None, {session.get_inputs()[0].name: ids.numpy()})
    assert_close(torch.from_numpy(out), model(ids))
    assert kind != "plain" or torch.from_numpy(out)[..., 0].signbit().all()
