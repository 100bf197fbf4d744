"""The steps of small training programs, and a run of them on our modules or on torch's.

A program is its tables and a list of steps, each the name of an operation and its arguments.
"""

import inspect
import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Barrier

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import register_multi_grad_hook, saved_tensors_hooks
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import fused_pool as fp

ROWS, WIDTH, LONGEST = 5, 2, 6
FEATURES = {"a": 0, "b": 1, "c": 0}
BATCHES = [
    [[0], [1]],
    [[2], []],
    [[1, 1], [3, 1]],
    [[], [4, 0]],
    [[3, 2, 0, 2], [2, 4]],
    [[], []],
]
# Each takes a call and a dense parameter, without which reentrant checkpointing has no backward.
WRAPPERS = {
    "bare": lambda call, gain: call(),
    "no_grad": lambda call, gain: torch.no_grad()(call)(),
    "saved_hooks": lambda call, gain: with_saved_copies(call),
    "checkpoint": lambda call, gain: checkpoint(lambda x: call() * x, gain, use_reentrant=False),
    "reentrant": lambda call, gain: checkpoint(lambda x: call() * x, gain, use_reentrant=True),
}
LOSSES = {
    "linear": lambda results: [x * pattern(*x.shape) for x in results],
    "square": lambda results: [x * x for x in results],
    "last": lambda results: results[-1:],  # whose gradient is one number, expanded
}
# An operation's arguments are drawn by name. Repeats make the usual more likely.
CHOICES = {
    "table": [0, 0, 1],
    "leaf": [0, 0, 0, 1, 2, 3],
    "result": [-1, 0, 1],
    "batch": range(len(BATCHES)),
    "weights": [None, None, "fixed", "learnt"],
    "wrapper": ["bare"] * 5 + list(WRAPPERS),
    "factor": [None, 0, 2, -1],  # what a hook multiplies by; with None it only observes
    "flag": [False, True],
    "keep": [False, False, False, True],
    "loss": list(LOSSES),
    "when": ["pre", "post", "backward_pre", "backward"],
}
KINDS = ["plain", "plain", "padded", "hashed", "hashed", "pruned", "parametrized"]
FORMS = [("sum", "sparse")] * 3 + [("mean", "sparse")]  # torch has no sparse max
FORMS += [("sum", "dense"), ("mean", "dense"), ("max", "dense")]
# As documented: where torch replaces a sparse .grad by a dense one, a deferred one changes itself.
TURNED_DENSE = "turned dense"
OPERATIONS = defaultdict(list)


def operation(*phases):
    """Make a method a step that may be drawn in these phases of a program."""

    def register(method):
        names = list(inspect.signature(method).parameters)[1:]
        for phase in phases:
            OPERATIONS[phase].append([[method.__name__], *(CHOICES[x] for x in names)])
        return method

    return register


def draw_tables(random):
    return [(random.choice(KINDS), *random.choice(FORMS)) for _ in range(2)]


def draw_steps(random, **phases):
    """From the least to the most steps of each phase, in order."""
    return [
        tuple(map(random.choice, random.choice(OPERATIONS[phase])))
        for phase, counts in phases.items()
        for _ in range(random.randint(*counts))
    ]


def pattern(*shape):
    """Small integers that differ from place to place."""
    numbers = [i * 3 % 7 - 2 for i in range(math.prod(shape))]
    return torch.tensor(numbers, dtype=torch.float64).view(shape).clone()


def chosen(tensors, index):
    """A list of one of those that need a gradient, or an empty one."""
    tensors = [x for x in tensors if x.requires_grad]
    return tensors and [tensors[index % len(tensors)]]


def raw(ids):
    return ids * 10**15 - 7


def with_saved_copies(call):
    with saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        return call()


def snapshot(x):
    """A flat list of what there is to see in a value."""
    if not isinstance(x, torch.Tensor):
        return [z for y in x for z in snapshot(y)] if isinstance(x, tuple | list) else [x]
    # The rows that a sparse gradient lists are those that a lazy optimizer updates.
    rows = x.detach().coalesce().indices().tolist() if x.is_sparse else "dense"
    return [f"{x.dtype}, {list(x.shape)}, {rows}", *x.detach().to_dense().flatten().tolist()]


def scaled(x, factor):
    if isinstance(x, tuple):
        return tuple(scaled(y, factor) for y in x)
    return x if x is None else x * factor


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


class TorchCollection(nn.ModuleList):
    def forward(self, inputs):
        for table in self:  # of a table's own hooks, a collection heeds only pruning
            for hook in table._forward_pre_hooks.values():
                if isinstance(hook, prune.BasePruningMethod):
                    hook(table, ())
        return torch.cat([self[i].forward(*inputs[name]) for name, i in FEATURES.items()], 1)


class Run:
    """One side's run of a program. ``seen`` has all that it observed, by step and observer."""

    def __init__(self, tables, is_ours, make_optimizer):
        self.is_ours, self.kinds = is_ours, [kind for kind, _, _ in tables]
        self.tables = [self.make_table(*table) for table in tables]
        self.id_weights, self.gain = nn.Parameter(pattern(LONGEST)), nn.Parameter(pattern(1))
        self.leaves = [*(next(x.parameters()) for x in self.tables), self.id_weights, self.gain]
        if is_ours:
            names = {feature: f"t{i}" for feature, i in FEATURES.items()}
            tables = {f"t{i}": table for i, table in enumerate(self.tables)}
            self.collection = fp.EmbeddingBagCollection(tables, names)
        else:
            self.collection = TorchCollection(self.tables)
        self.optimizer = make_optimizer(self.leaves, lr=0.25)
        self.results, self.aliases, self.used = [], [], set()
        self.seen, self.now = defaultdict(dict), None

    def make_table(self, kind, mode, layout):
        options = {"mode": mode, "sparse": layout == "sparse", "include_last_offset": True}
        # The fractions keep rounding from deciding a tie in max.
        rows = pattern(ROWS, WIDTH) + torch.arange(ROWS)[:, None] / 1024
        if kind == "hashed":
            rows[-1] = 0  # the last id comes during the program, and takes this free row
        if kind == "hashed" and self.is_ours:
            table = fp.HashedEmbeddingBag(ROWS, WIDTH, init_std=0, dtype=rows.dtype, **options)
            with torch.no_grad():
                table(raw(torch.arange(ROWS - 1)[None]))
                table.weight.copy_(rows)
            return table
        bag = fp.EmbeddingBag if self.is_ours else nn.EmbeddingBag
        padding = 1 if kind == "padded" else None
        table = bag.from_pretrained(rows, freeze=False, padding_idx=padding, **options)
        if kind == "pruned":
            prune.custom_from_mask(table, "weight", pattern(ROWS, WIDTH) != 1)
        if kind == "parametrized":
            parametrize.register_parametrization(table, "weight", Doubled())
        return table

    def run(self, program):
        for self.now in enumerate([*program, ("look",)]):
            name, *arguments = self.now[1]
            try:
                getattr(self, name)(*arguments)
            except RuntimeError as error:
                # How far a failed pass got depends on the order of its nodes, so start afresh.
                self.seen[self.now] = {"raised": error}
                self.results, self.aliases = [], []
                self.optimizer.zero_grad()
        return self.seen

    def see(self, value, observer="itself"):
        self.seen[self.now].setdefault(observer, []).extend(snapshot(value))

    def hook(self, factor, shown=lambda x: x):
        """A hook that notes its first argument, and multiplies it unless the factor is None."""
        observer = self.now

        def hook(x, *others):
            self.see(shown(x, *others), observer)
            return None if factor is None else scaled(x, factor)

        return hook

    def arguments(self, table, batch, weights):
        first, second = BATCHES[batch % len(BATCHES)]
        ids = torch.tensor(first + second, dtype=torch.int64)
        weights = weights if self.tables[table].mode == "sum" else None
        self.used.add((self.kinds[table], weights))
        by_id = {"fixed": pattern(LONGEST), "learnt": self.id_weights}.get(weights)
        return (
            raw(ids) if self.is_ours and self.kinds[table] == "hashed" else ids,
            torch.tensor([0, len(first), len(ids)]),
            by_id[: len(ids)] if weights else None,
        )

    def emit(self, call, wrapper="bare"):
        self.used.add(wrapper)
        device = self.gain.device

        def placed():  # a recomputation runs without the default device
            with nullcontext() if device.type == "cpu" else device:
                return call()

        self.results.append(WRAPPERS[wrapper](placed, self.gain))
        self.see([self.results[-1], self.results[-1].requires_grad])

    def drop_copied_rows(self, *wrappers):
        """With learnt weights a hashed table saves a copy of its rows, and torch's bag its weight.

        So only torch refuses a step before backward, and a checkpoint may miss a tensor on one side
        only if something is frozen meanwhile.
        """
        if self.used >= {("hashed", "learnt"), *wrappers}:
            self.results, self.used = [], set()

    def total(self, loss, keep):
        terms = LOSSES[loss](self.results)
        if not keep:
            self.results = []
        return sum((x.sum() for x in terms), pattern().requires_grad_())

    @operation("lookup", "lookup", "use")
    def module(self, table, batch, weights, wrapper):
        self.emit(lambda: self.tables[table](*self.arguments(table, batch, weights)), wrapper)

    @operation("lookup", "use")
    def collect(self, batch, weights, wrapper):
        def inputs():
            features = zip(FEATURES.items(), (weights, None, None), strict=True)
            return {x: self.arguments(i, batch + ord(x), w) for (x, i), w in features}

        self.emit(lambda: self.collection(inputs()), wrapper)

    @operation("lookup", "use")
    def function(self, table, batch, weights, wrapper, flag):
        if self.kinds[table] == "hashed":  # whose weight is not for use outside its module
            return self.module(table, batch, weights, wrapper)
        bag, mode = fp.embedding_bag if self.is_ours else F.embedding_bag, self.tables[table].mode
        options = {"mode": mode, "sparse": not flag and mode != "max", "include_last_offset": True}

        def call():
            ids, offsets, by_id = self.arguments(table, batch, weights)
            return bag(ids, self.leaves[table], offsets, per_sample_weights=by_id, **options)

        self.emit(call, wrapper)

    @operation("use")
    def embedding(self, table, batch, flag):
        if self.kinds[table] != "hashed":
            ids = self.arguments(table, batch, None)[0]
            self.emit(lambda: F.embedding(ids, self.leaves[table], sparse=not flag))

    @operation("use")
    def matmul_or_l2(self, table, flag):
        if self.kinds[table] != "hashed":
            weight, x = self.leaves[table], (self.results or [pattern(2, WIDTH)])[0]
            self.emit(lambda: weight.square() if flag else x[:, :WIDTH] @ weight.T)

    @operation("between")
    def change_result(self, result, flag):
        for x in chosen(self.results, result):
            self.see(x.relu_() if flag else x.mul_(2))

    @operation("between")
    def penalty(self, result):
        """Torch's bag has no second derivative, but what follows it has."""
        for x in chosen(self.results, result):
            self.emit(lambda x=x: torch.autograd.grad(x.square().sum(), x, create_graph=True)[0])

    @operation("between")
    def result_hook(self, result, factor):
        for x in chosen(self.results, result):
            x.register_hook(self.hook(factor))

    @operation("between", "between")
    def node_hook(self, result, factor, flag):
        # A node's inputs are its own affair, so only its result's gradient is noted.
        for x in chosen(self.results, result):
            if flag:
                x.grad_fn.register_prehook(self.hook(factor, lambda grads: grads[0]))
            else:
                x.grad_fn.register_hook(self.hook(factor, lambda _, grads: grads[0]))

    @operation("before", "between")
    def weight_hook(self, leaf, factor):
        for x in chosen(self.leaves, leaf):
            x.register_hook(self.hook(factor))

    @operation("before", "between")
    def accumulated_hook(self, leaf, factor):
        note = self.hook(None)

        def hook(weight):
            note(weight.grad)
            if factor is not None and weight.grad is not None:
                weight.grad = weight.grad.mul_(factor) if factor else None

        for x in chosen(self.leaves, leaf):
            x.register_post_accumulate_grad_hook(hook)

    @operation("between")
    def multi_hook(self, leaf, result):
        tensors = chosen(self.leaves, leaf) + chosen(self.results, result)
        register_multi_grad_hook(tensors, self.hook(None))

    @operation("before")
    def module_hook(self, table, flag, when, factor):
        module, hook = self.collection if flag else self.tables[table], self.hook(factor)
        if when == "pre" and not flag:
            # A hashed table refuses to recompute a call with other ids, where torch goes on.
            if self.kinds[table] == "hashed" and self.used & {"checkpoint", "reentrant"}:
                self.results, self.used = [], set()
            module.register_forward_pre_hook(lambda _, x: (x[0].flip(0), x[1], hook(x[2])))
        elif when == "post":
            module.register_forward_hook(lambda _, __, out: hook(out))
        elif when == "backward_pre":
            module.register_full_backward_pre_hook(lambda _, grads: hook(grads))
        elif when == "backward":
            module.register_full_backward_hook(lambda _, grads, __: hook(grads))

    @operation("before", "between", "between", "between")
    def toggle_frozen(self, leaf):
        self.drop_copied_rows("checkpoint")
        self.leaves[leaf].requires_grad_(not self.leaves[leaf].requires_grad)

    @operation("backward", "backward", "backward")
    def backward(self, loss, keep):
        self.total(loss, keep).backward(retain_graph=keep)

    @operation("backward")
    def backward_to(self, leaf, loss, keep, flag):
        inputs = chosen(self.leaves, leaf)
        self.total(loss, keep).backward(inputs=inputs, retain_graph=keep, create_graph=flag)

    @operation("backward")
    def grad(self, leaf, result, loss, keep, flag):
        inputs = chosen(self.leaves, leaf) + chosen(self.results, result)
        options = {"retain_graph": keep, "create_graph": flag, "allow_unused": True}
        self.see(torch.autograd.grad(self.total(loss, keep), inputs, **options))

    @operation("after")
    def backward_twice(self, flag):
        total = self.total("linear", keep=False)
        total.backward(retain_graph=flag)
        total.backward()

    def backward_in_threads(self):
        results, self.results = [x for x in self.results if x.requires_grad], []
        barrier = Barrier(max(len(results), 1))

        def work(x):
            barrier.wait()
            for _ in range(10):
                x.backward(pattern(*x.shape), retain_graph=True)

        with ThreadPoolExecutor(barrier.parties) as pool:
            list(pool.map(work, results))

    @operation("after", "after", "between")
    def alias(self):
        self.aliases += [(x.grad, x.grad.layout) for x in self.leaves if x.grad is not None]

    @operation("after")
    def look(self):
        """A step of its own, since reading ``.grad`` after every step could hide a fault."""
        self.see([x.grad for x in self.leaves], "grads")
        for i, (grad, layout) in enumerate(self.aliases):
            self.see(grad if grad.layout is layout else TURNED_DENSE, f"alias {i}")
        self.see(self.leaves, "weights")

    @operation("after", "between")
    def zero_grad(self, flag):
        self.optimizer.zero_grad(set_to_none=flag)

    @operation("after", "after", "between")
    def step(self):
        self.drop_copied_rows()
        self.optimizer.step()
        self.see(self.leaves)

    @operation("after", "after")
    def clip(self, flag):
        name = "clip_grad_value_" if flag else "clip_grad_norm_"
        if self.is_ours:
            return self.see(getattr(fp.optim, name)(self.leaves, 2))
        # Torch clips only dense gradients.
        grads = [x.grad for x in self.leaves if x.grad is not None]
        stand_ins = [torch.zeros(x.shape, dtype=x.dtype) for x in grads]
        for x, grad in zip(stand_ins, grads, strict=True):
            x.grad = grad.to_dense()
        self.see(getattr(nn.utils, name)(stand_ins, 2) if grads or not flag else None)
        for x, grad in zip(stand_ins, grads, strict=True):
            if grad.is_sparse:
                grad.copy_(x.grad.sparse_mask(grad.coalesce()))
