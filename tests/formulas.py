"""The optimizers' settings that tests try, and an independent step for each."""

import copy

import torch

import fused_pool as fp

TORCH_RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adam", {"weight_decay": 0.1, "maximize": True}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.6), "eps": 0.1}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.3}),
    ("RMSprop", {"eps": 1e-3}),
    ("RMSprop", {"momentum": 0.5, "alpha": 0.8, "weight_decay": 0.1, "eps": 1e-3}),
    ("RMSprop", {"centered": True, "alpha": 0.9, "maximize": True, "eps": 1e-3}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9, "eps": 0.1}),
]
OWN_RULES = [
    ("RowwiseAdagrad", {}),
    ("RowwiseAdagrad", {"weight_decay": 0.2, "initial_accumulator_value": 0.5, "eps": 0.1}),
    ("FTRL", {}),
    ("FTRL", {"l1": 0.7, "l2": 0.3, "beta": 0.0}),
]
RULES = TORCH_RULES + OWN_RULES
NAMES = sorted({name for name, _ in RULES})


def make(name, parameters, **options):
    return getattr(fp.optim, name)(parameters, **{"lr": 0.1, **options})


class Formula:
    """A dense float64 step of every row, after which the untouched ones are put back."""

    def __init__(self, name, options, weight):
        self.name, self.options, self.w = name, options, weight.detach().double().clone()
        start = options.get("initial_accumulator_value", 0.0)
        self.n, self.z = torch.full_like(self.w, start), torch.zeros_like(self.w)
        if hasattr(torch.optim, name):
            self.torch = getattr(torch.optim, name)([self.w], lr=0.1, **options)

    def states(self):
        if not hasattr(self, "torch"):
            return {"w": self.w, "n": self.n, "z": self.z}
        return {"w": self.w, **{k: v for k, v in self.torch.state[self.w].items() if k != "step"}}

    def step(self, g, rows):
        before, get = copy.deepcopy(self.states()), self.options.get
        if self.name == "RowwiseAdagrad":
            g = g + get("weight_decay", 0) * self.w
            self.n += g.square().mean(tuple(range(1, g.dim())), True) if g.dim() > 1 else g.square()
            self.w -= 0.1 * g / (self.n.sqrt() + get("eps", 1e-10))
        elif self.name == "FTRL":
            self.z += g - ((self.n + g * g).sqrt() - self.n.sqrt()) / 0.1 * self.w
            self.n += g * g
            rate = 1 / ((get("beta", 1) + self.n.sqrt()) / 0.1 + get("l2", 0))
            moved = -rate * (self.z - self.z.sign() * get("l1", 0))
            self.w.copy_(torch.where(self.z.abs() <= get("l1", 0), 0, moved))
        else:
            self.w.grad = g
            self.torch.step()
        untouched = [row for row in range(len(self.w)) if row not in rows]
        for key, state in self.states().items():
            state[untouched] = before[key][untouched] if key in before else 0
