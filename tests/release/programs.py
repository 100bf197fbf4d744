"""Small programs on the public names alone, which a release and the present code both run."""

import inspect

import torch
from torch import nn

import fused_pool as fp
import fused_pool.testing

STORED_STEPS, LATER_STEPS = range(3), range(3, 6)
SHARDED_CAPACITY = 16


def plain(**options):
    return fp.EmbeddingBag(11, 3, **{"sparse": True, **options})


def hashed(capacity=7, **options):
    return fp.HashedEmbeddingBag(capacity, 3, padding_idx=1, **options)


def collection(capacity=10):
    tables = {"items": plain(mode="max"), "tags": plain(padding_idx=1), "raw": hashed(capacity)}
    features = {"seen": "items", "tag": "tags", "liked": "items", "raw": "raw"}
    return fp.EmbeddingBagCollection(tables, features)


def converted():
    return fp.convert(nn.Sequential(nn.EmbeddingBag(11, 3), nn.Linear(3, 2)))


def unpooled(**options):
    return nn.Sequential(fp.Embedding(11, 3, padding_idx=1, **options), nn.Linear(3, 2))


class Expiring(nn.Module):
    """Leaves free rows among the taken ones, and goes by the ages that a hashed table stores."""

    def __init__(self):
        super().__init__()
        self.table = fp.HashedEmbedding(9, 3, admit_after=2)

    def forward(self, ids):
        if self.training and isinstance(self.table, fp.HashedEmbedding):
            self.table.expire(older_than=2)
        return self.table(ids)


class OwnState(fp.HashedEmbeddingBag):
    """A user's subclass, whose pickle has all the private objects that a table holds."""

    def __getstate__(self):
        return self.__dict__.copy()


def frozen():
    table = hashed()
    table.assign([0, 3, 5, 8], torch.randn(4, 3))
    return table.freeze()


# A model, and the name and settings of its optimizer. A release has those that it could build.
TRAINED = {
    "sgd": (plain, "SGD", {}),
    "momentum": (lambda: plain(mode="sqrtn"), "SGD", {"momentum": 0.9, "dampening": 0.2}),
    "adagrad": (lambda: plain(mode="sum"), "Adagrad", {"lr_decay": 0.1}),
    "rowwise": (lambda: plain(padding_idx=-1), "RowwiseAdagrad", {}),
    "amsgrad": (converted, "Adam", {"amsgrad": True}),
    "ftrl": (lambda: plain(max_norm=1.0, scale_grad_by_freq=True), "FTRL", {"l1": 0.01}),
    "bfloat16": (lambda: plain(dtype=torch.bfloat16), "AdamW", {"seed": 5}),
    "hashed": (hashed, "Adam", {}),
    "admission": (lambda: hashed(admit_after=2, sparse=False), "Adagrad", {}),
    "collection": (collection, "RowwiseAdagrad", {}),
    "unpooled": (unpooled, "Adam", {"weight_decay": 0.1}),
    "expiring": (Expiring, "Adagrad", {}),
    "frozen": (frozen, "SGD", {"momentum": 0.5}),
    "named back end": (lambda: plain(backend="torch"), "Adagrad", {}),
    "subclass": (lambda: OwnState(7, 3), "Adagrad", {}),
    "deferred, dense": (unpooled, "AdamW", {"defer": True}),
    "deferred, sparse": (lambda: unpooled(sparse=True), "SGD", {"momentum": 0.9, "defer": True}),
    "deferred, bfloat16": (lambda: plain(dtype=torch.bfloat16), "FTRL", {"defer": True}),
    "collection, deferred": (collection, "RowwiseAdagrad", {"defer": True}),
}
# The trained model that is quantised, and the bits.
QUANTISED = {
    "8 bits": ("rowwise", 8),
    "4 bits": ("bfloat16", 4),
    "hashed, 8 bits": ("hashed", 8),
    "collection, 4 bits": ("collection", 4),
    "unpooled, 8 bits": ("unpooled", 8),
    "expiring, 4 bits": ("expiring", 4),
}
EXPORTED = ["amsgrad", "ftrl", "hashed", "collection", "8 bits", "hashed, 8 bits"]
EXPORTED += ["unpooled", "expiring", "named back end", "unpooled, 8 bits"]
# The trained model whose changes are published, and the bits that they are packed to.
PUBLISHED = [("unpooled", None), ("expiring", None), ("collection, deferred", 8)]


def build(name):
    """A new model, and its optimizer unless it is quantised."""
    if name in QUANTISED:
        source, bits = QUANTISED[name]
        return fp.quantize(build(source)[0], bits, embeddings=True), None
    make, rule, settings = TRAINED[name]
    model = make()
    return model, getattr(fp.optim, rule)(model.parameters(), lr=0.1, **settings)


def build_sharded():
    torch.manual_seed(0)
    model = fp.distributed.shard(collection(SHARDED_CAPACITY))
    return model, fp.optim.Adam(model.parameters(), lr=0.1)


def build_whole_model():
    """One table is sharded, and the smaller one replicated."""
    torch.manual_seed(0)
    model = fp.distributed.shard_tables(TwoTables(), min_rows=12)
    return model, fp.optim.Adagrad(model.parameters(), lr=0.1, defer=True)


class TwoTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Embedding(13, 3), nn.EmbeddingBag(11, 3, sparse=True)

    def forward(self, ids):
        return self.large(ids).sum(1) * self.small(ids)


def server(name, bits):
    """A model that has yet to get the changes of the one of this name."""
    model = build(name)[0].eval()
    return model if bits is None else fp.quantize(model, bits, embeddings=True)


def served(name, model):
    return run(name, model, None, LATER_STEPS)[: len(LATER_STEPS)]


def batch(name, step):
    ids = (torch.tensor([[0, 1, 3], [3, 4, 0]]) + 2 * step) % 11
    if not name.startswith("collection"):
        return ids
    return {"seen": ids, "tag": ids.flip(0), "liked": 10 - ids, "raw": ids << 40}


def run(name, model, optimizer, steps):
    """Each step's result, and the weights after training if there is an optimizer."""
    results = []
    for step in steps:
        out = model(batch(name, step))
        results.append(out.detach())
        if optimizer is not None:
            optimizer.zero_grad()
            out.float().sin().sum().backward()
            optimizer.step()
    return results + [p.detach().clone() for p in model.parameters()]


def run_graph(name, graph):
    """Serve from a traced model, then train it if it has weights."""
    results = run(name, graph, None, LATER_STEPS)
    if parameters := list(graph.parameters()):
        results += run(name, graph, fp.optim.SGD(parameters, 0.1), LATER_STEPS)
    return results


def public_values():
    modules = fp, fp.optim, fp.distributed, fp.sync, fused_pool.testing
    values = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def interface():
    """The parameters of each public function, class and method, as name, kind and default."""
    callables = public_values()
    for name, value in public_values().items():
        for base in value.__mro__ if inspect.isclass(value) else ():
            own = vars(base) if base.__module__.startswith("fused_pool") else ()
            methods = (x for x in own if not x.startswith("_") and callable(getattr(value, x)))
            callables |= {f"{name}.{x}": getattr(value, x) for x in methods}
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(value).parameters.values()
        ]
        for name, value in sorted(callables.items())
    }


def schemas():
    names = "pool", "pool_packed", "accumulate", "dots", "renorm_"
    return [str(getattr(torch.ops.fused_pool, name).default._schema) for name in names]
