"""A fused model beside its plain twin, and a stand-in for rows that are out of date."""

import copy

import torch
from torch import nn

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied
from fused_pool._weight.guard import guard_of

ROWS, WIDTH = 40, 2


def ids_at(step, device=None):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(ROWS, (4, 3), generator=generator, device="cpu").to(device)


class Net(nn.Module):
    """A table and a layer. ``use`` gives vectors from the table and some ids."""

    def __init__(self, table=None, use=None):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH) if table is None else table
        self.layer, self.use = nn.Linear(WIDTH, 1), use

    def forward(self, ids):
        vectors = self.table(ids) if self.use is None else self.use(self.table, ids)
        return self.layer(vectors).square().mean()


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.1, eps=1e-3)


def plain_step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = model(ids)
    loss.backward()
    optimizer.step()
    return loss.detach()


class Twins:
    """Two copies of a model with an optimizer each, of which the first is fused."""

    def __init__(self, model=None, make_optimizer=adam, make_twins=None):
        self.ours = Net().double() if model is None else model
        self.torchs = copy.deepcopy(self.ours)
        self.optimizer = make_optimizer(self.ours.parameters())
        self.twin_optimizer = (make_twins or make_optimizer)(self.torchs.parameters())
        self.fusion, self.steps = fp.fuse(self.ours, self.optimizer), 0
        self.sides = (self.ours, self.optimizer), (self.torchs, self.twin_optimizer)

    @property
    def weight(self):
        return self.ours.table.weight

    def train(self, steps=3, step=plain_step, looks=True, **tolerance):
        """Train both. After each step it compares their losses and, if it ``looks``, all else."""
        for _ in range(steps):
            self.steps += 1
            ids = ids_at(self.steps, self.ours.layer.weight.device)
            torch.testing.assert_close(*(step(*side, ids) for side in self.sides), **tolerance)
            if looks:
                self.check(**tolerance)
        return self

    def lag(self, steps=4, step=plain_step):
        """Train both, so that our table's idle rows end up behind."""
        self.train(steps, step, looks=False)
        if not is_behind(self.weight):  # in float64, Adam's series is restarted in its first steps
            assert "error bound" in str(self.fusion), self.fusion
            assert is_behind(self.train(1, step, looks=False).weight), self.fusion
        return self

    def check(self, **tolerance):
        torch.testing.assert_close(self.ours.state_dict(), self.torchs.state_dict(), **tolerance)
        if type(self.optimizer) is type(self.twin_optimizer):
            ours, torchs = self.optimizer.state_dict(), self.twin_optimizer.state_dict()
            torch.testing.assert_close(ours["state"], torchs["state"], **tolerance)
            assert ours["param_groups"] == torchs["param_groups"]

    def is_deferred(self):
        return unmultiplied(self.weight.grad) is not None


def is_behind(weight):
    return bool((guard := guard_of(weight)) and guard.behind.catch_up)


def leave_behind(weight):
    """Turn a guarded weight's rows to NaN until they are caught up. Returns whether it could."""

    def spoil(memory):
        truth, rows = memory[0].clone(), memory[0]
        rows.data.fill_(torch.nan)
        stale = torch.ones(len(rows), dtype=torch.bool, device=rows.device)

        def catch_up(ids):
            wanted = stale.clone()
            if ids is not None:
                wanted &= torch.isin(torch.arange(len(rows), device=rows.device), ids)
            rows.data[wanted], stale[wanted] = truth[wanted], False
            return rows

        return catch_up

    if (guard := guard_of(weight)) is None:
        return False
    guard.open()
    guard.behind.watch(states := [torch.ones(1)])  # which no optimizer has
    return not guard.behind.why_exposed() and bool(guard.behind.begin(states, spoil))
