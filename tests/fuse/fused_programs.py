"""More steps for the random programs: what is done to a fused weight and to its optimizer."""

import copy
import io
import pickle
import warnings

import torch
import torch.nn.functional as F
from interpreter import CHOICES, ROWS, WIDTH, Run, operation, pattern
from torch import Tensor, nn
from twins import leave_behind

import fused_pool as fp

# A large eps keeps a gradient's rounding from deciding its direction.
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.5, "dampening": 0.25, "weight_decay": 0.125}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adagrad", {"eps": 0.5, "lr_decay": 0.25, "initial_accumulator_value": 1}),
    ("RMSprop", {"eps": 0.5, "momentum": 0.5, "centered": True}),
    ("Adam", {"eps": 0.5}),
    ("Adam", {"eps": 0.5, "weight_decay": 0.125, "amsgrad": True, "fused": True}),
    ("AdamW", {"eps": 0.5, "amsgrad": True, "fused": True}),
    ("AdamW", {"eps": 0.5, "maximize": True, "foreach": True}),
]
LOOKUPS = {
    "index": lambda w, ids: w[ids],
    "negative": lambda w, ids: w[ids - ROWS],
    "list": lambda w, ids: w[ids.tolist() or [0], :],
    "index_select": lambda w, ids: w.index_select(0, ids.int()),
    "padded": lambda w, ids: F.embedding(ids, w, padding_idx=-3, scale_grad_by_freq=True),
    "max_norm": lambda w, ids: F.embedding(ids, w, max_norm=2),
    "mask": lambda w, ids: w[torch.arange(ROWS) < len(ids)],
}
PENALTIES = {
    "pow": lambda w: 0.25 * w.pow(2).sum(),
    "square": lambda w: torch.sum(0.125 * torch.square(w)),
    "zero": lambda w: 0 * (w**2).sum(),
    "mean": lambda w: (w * w / 4).mean(),
    "norm": lambda w: w.norm(2) * 0.7,  # so that no step ends at 0, where rounding gives the slope
    "squared norm": lambda w: torch.norm(w, 2) ** 2 / 8,
    "by row": lambda w: w.square().sum(1),
    "l1": lambda w: w.norm(1),
}


def _scripted(w):
    table = nn.Embedding(ROWS, WIDTH)
    table.weight = w
    return torch.jit.script(table)(torch.arange(ROWS))


def _as_data(w):
    (x := torch.zeros(1, dtype=w.dtype)).data = w
    return x


def _saved(w):
    torch.save(w, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _copied_quietly(w):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.tensor(w)


# The first of these pass `__torch_function__` by.
READS = {
    "tensor": _copied_quietly,
    "as_subclass": lambda w: Tensor.as_subclass(w, Tensor),
    "func": lambda w: torch.func.grad(lambda x: (x**3).sum())(w),
    "vmap": lambda w: torch.vmap(torch.sum)(w),
    "as data": _as_data,
    "data": lambda w: w.data,
    "detach": lambda w: w.detach(),
    "numpy": lambda w: torch.from_numpy(w.detach().numpy()) if w.is_cpu else w.detach(),
    "row": lambda w: w[1],
    "tolist": lambda w: torch.tensor(w.tolist(), dtype=w.dtype),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "save": _saved,
    "parameter": nn.Parameter,
}
if hasattr(torch.jit, "script"):
    READS["script"] = _scripted
WRITES = {
    "mul_": lambda w: w.mul_(0.5),
    "row": lambda w: w.__setitem__(2, 1),
    "data": lambda w: w.data.add_(1),
    "new data": lambda w: setattr(w, "data", pattern(ROWS, WIDTH) + w / 2),
    "init": lambda w: nn.init.constant_(w[3:], 0.5),
    "out": lambda w: torch.mul(w, 0.75, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 0.25),
}
CHOICES.update(way=list(LOOKUPS), term=list(PENALTIES), reader=list(READS), writer=list(WRITES))


class FusedRun(Run):
    """A run on torch's modules and optimizer. ``how`` is "plain", "fused" or "behind"."""

    def __init__(self, tables, how, make_optimizer):
        super().__init__(tables, False, make_optimizer)
        self.model, self.how, self.fusion = nn.ModuleList(self.tables), how, None
        self.views, self.squares = [], []
        self.toggle_fusion()

    def run(self, program):
        return super().run([*program, ("look_at_state",), ("look_at_views",)])

    def drop_copied_rows(self, *wrappers):
        """With learnt weights, a fused bag has one node for those and one for its table.

        So torch alone refuses a changed table if only the second runs, or follows new ``.data``,
        and a checkpoint misses a tensor on one side only if the table is frozen meanwhile.
        """
        if self.used >= set(wrappers) and any(x[1] == "learnt" for x in self.used):
            self.results, self.used = [], set()

    def drop_checkpoints(self):
        """A table must be fused in a recomputation if and only if it was in the call."""
        if "checkpoint" in self.used:
            self.results, self.used = [], set()

    def before_step(self):
        self.drop_copied_rows()
        if type(self.optimizer) is torch.optim.SGD and any(x.sparse for x in self.tables):
            self.drop_checkpoints()  # a step that finds its gradient dense takes it

    @operation("fused any")
    def toggle_fusion(self):
        self.drop_checkpoints()
        if self.fusion:
            self.fusion = self.fusion.remove()
        elif self.how != "plain":
            self.fusion = fp.fuse(self.model, self.optimizer)

    @operation("fused use", "fused use")
    def look_up(self, table, batch, way, wrapper):
        if way == "max_norm":
            self.drop_copied_rows()
        ids = self.arguments(table, batch, None)[0]
        self.emit(lambda: LOOKUPS[way](self.leaves[table], ids).view(-1, WIDTH)[:2], wrapper)

    @operation("fused use", "fused use")
    def penalise(self, table, term, wrapper):
        self.emit(lambda: PENALTIES[term](self.leaves[table]).view(-1, 1).repeat(1, 2), wrapper)

    @operation("fused any")
    def hold_squares(self, table):
        self.squares.append(2 * self.leaves[table] ** 2)

    @operation("fused any")
    def look_at_squares(self, flag):
        self.see([x.sum() if flag else x for x in self.squares])

    @operation("fused any", "fused any", "fused any")
    def read(self, table, reader, keep):
        self.see(value := READS[reader](self.leaves[table]))
        self.views += [value.detach()] * keep

    @operation("fused any")
    def look_at_views(self):
        self.see(self.views)

    @operation("fused any", "fused any")
    def write(self, table, writer):
        self.drop_copied_rows()
        with torch.no_grad():
            WRITES[writer](self.leaves[table])

    @operation("fused any")
    def write_to_views(self, flag):
        self.drop_copied_rows()
        for x in self.views:
            (x.data if flag else x).mul_(0.5)

    @operation("fused any")
    def reload(self, flag):
        """Load the model or the optimizer, with other values than it has."""
        self.drop_copied_rows()
        state = copy.deepcopy((self.optimizer if flag else self.model).state_dict())
        for own in state["state"].values() if flag else [state]:
            own.update({name: x * 2 for name, x in own.items() if "mask" not in name})
        (self.optimizer if flag else self.model).load_state_dict(state)

    @operation("fused any")
    def look_at_state(self):
        for x in self.leaves:
            state = self.optimizer.state.get(x, {})
            self.see([[name, state[name]] for name in sorted(state)])

    @operation("fused any")
    def write_state(self, table, flag):
        if flag and type(self.optimizer) is not torch.optim.Adagrad:  # which 2.11 would not remake
            self.optimizer.state.pop(self.leaves[table], None)
        for x in self.optimizer.state.get(self.leaves[table], {}).values():
            x.mul_(4)

    @operation("fused any")
    def halve_rate(self):
        self.optimizer.param_groups[0]["lr"] /= 2

    @operation("fused after")
    def torchs_clip(self, flag):
        dense = [x for x in self.leaves if x.grad is not None and not x.grad.is_sparse]
        if flag and dense:
            nn.utils.clip_grad_value_(dense, 2)
        else:
            self.see(nn.utils.clip_grad_norm_(dense, 2))

    @operation("fused after", "fused after")
    def step(self):
        """It looks at nothing, so that rows which are behind stay so."""
        self.before_step()
        self.optimizer.step()
        self.fall_behind()

    @operation("fused any", "fused any", "fused after")
    def train(self, table, batch):
        """Enough plain steps for idle rows to fall behind, if they can."""
        for later in range(3):
            self.optimizer.zero_grad()
            self.tables[table](*self.arguments(table, batch + later, None)).sum().backward()
            self.before_step()
            self.optimizer.step()

    @operation("fused after")
    def step_with_closure(self, table, batch, term):
        def closure():
            self.optimizer.zero_grad()
            loss = self.tables[table](*self.arguments(table, batch, None)).sum()
            (loss := loss + PENALTIES[term](self.leaves[table]).sum() + self.gain.sum()).backward()
            return loss

        self.before_step()
        self.see(self.optimizer.step(closure))
        self.fall_behind()

    @operation("fused any")
    def fall_behind(self):
        for x in self.leaves if self.how == "behind" else ():
            leave_behind(x)
