"""Each optimizer's arguments, state and numbers."""

import math
from itertools import groupby
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from .._backends import rules
from ._base import Job, RowOptimizer
from ._plan import Group
from ._state import FORMAT_VERSION, check_number

_SIGNS = 1.0, -1.0  # of the gradient, by `maximize`
_OWN_FORMAT = {"format_version": FORMAT_VERSION}  # for the optimizers that torch does not have


def _arguments(constructor_locals: Group) -> Group:
    """A constructor's arguments after ``params``, which are the optimizer's defaults."""
    return {k: x for k, x in constructor_locals.items() if k not in ("self", "params", "__class__")}


class SGD(RowOptimizer):
    """`torch.optim.SGD`, lazy on sparse gradients: a row moves only in the steps that touch it.

    With momentum, the state is ``momentum_buffer``, shaped like the parameter. ``seed`` is for the
    stochastic rounding of half-precision parameters. With ``defer``, backward keeps a table's
    gradient as ids and upstream gradients, and the step sums and applies it in one pass; dense
    parameters then take our kernel too. The results are the same within rounding. ``capturable``
    also defers, and on a GPU keeps the step count and ``lr`` there, so that a CUDA graph can replay
    the step.

    Raises:
        ValueError, TypeError: a setting is out of range, or of the wrong type.

    >>> table = fp.EmbeddingBag.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([[0, 2]])).sum().backward()
    >>> SGD(table.parameters(), lr=1).step()
    >>> table.weight.tolist()
    [[-0.5], [0.0], [-0.5]]
    """

    _numbers = ("lr", "momentum", "dampening", "weight_decay")
    _rules = rules.Sgd, rules.Momentum
    _torch_function = staticmethod(sgd)
    _torch_options = ("momentum", "nesterov", "fused")
    _counts_steps = False  # as in torch, unless the count seeds the rounding

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        seed: int = 0,
        defer: bool = False,
    ) -> None:
        super().__init__(params, _arguments(locals()))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")

    def _gain(self, group: Group, parameter: Any, step: int) -> float:
        # As in torch, the gradient that starts a buffer is not dampened.
        state = self.state.get(parameter, {})
        has_begun = "momentum_buffer" in state and (step > 1 or "step" not in state)
        return 1 - group["dampening"] if has_begun else 1

    def _rule(self, group: Group, parameter: Tensor | None, step: int) -> rules.Rule:
        shared = _SIGNS[bool(group["maximize"])], group["weight_decay"], group["lr"]
        if not group["momentum"]:
            return rules.Sgd(*shared)
        gain = self._gain(group, parameter, step) if group["dampening"] else 1
        return rules.Momentum(*shared, group["momentum"], gain, bool(group["nesterov"]))

    def _torch_step(self, group: Group, jobs: list[Job]) -> None:
        for gain, alike in groupby(jobs, lambda x: self._gain(group, x.slot.parameter, x.step + 1)):
            rows = [(x.slot.parameter, x.grad, x.state.get("momentum_buffer")) for x in alike]
            lists: Any = map(list, zip(*rows, strict=True))
            dampening = 0 if gain == 1 else group["dampening"]
            sgd(*lists, dampening=dampening, **self._torch_settings(group))


class Adagrad(RowOptimizer):
    """`torch.optim.Adagrad`, lazy on sparse gradients, where it also allows ``weight_decay``.

    The state is ``sum``, shaped like the parameter. ``seed``, ``defer`` and errors are as in `SGD`.

    >>> optimizer = Adagrad(fp.EmbeddingBag(10, 4, sparse=True).parameters(), lr=0.1)
    """

    _numbers = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")
    _rules: ClassVar[tuple[type[rules.Adagrad], ...]] = (rules.Adagrad,)
    _torch_function = staticmethod(adagrad)
    _torch_states = ("sum",)
    _torch_options = ("lr_decay", "eps", "fused")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        seed: int = 0,
        defer: bool = False,
    ) -> None:
        super().__init__(params, _arguments(locals()))

    def share_memory(self) -> None:
        """Put every parameter's ``sum`` in shared memory, for training in several processes."""
        self._allocate(lambda _: True)
        self._early.clear()
        for state in self.state.values():
            state["sum"].share_memory_()

    @classmethod
    def _rule(cls, group: Group, parameter: Tensor | None, step: int) -> rules.Rule:
        rule = cls._rules[-1 if parameter is None or parameter.dim() > 1 else 0]
        lr = group["lr"] / (1 + (step - 1) * group["lr_decay"])
        return rule(_SIGNS[bool(group["maximize"])], group["weight_decay"], lr, group["eps"])


class RowwiseAdagrad(Adagrad):
    """Adagrad with one number a row: ``s += mean(g²)``, then ``w -= lr·g / (√s + eps)``.

    A row is axis 0, in dense parameters too. Parameters of fewer than two axes get plain Adagrad.
    The state is ``sum``, ``[rows]``. The arguments and errors are `Adagrad`'s.

    >>> optimizer = RowwiseAdagrad(fp.EmbeddingBag(10, 4, sparse=True).parameters(), lr=0.1)
    """

    _rules = rules.Adagrad, rules.RowwiseAdagrad
    _implied = _OWN_FORMAT


class RMSprop(RowOptimizer):
    """`torch.optim.RMSprop`, lazy on sparse gradients: only a touched row's averages decay.

    The state is ``square_avg``, with ``momentum_buffer`` if there is a momentum and ``grad_avg``
    if ``centered``, all shaped like the parameter. ``seed``, ``defer`` and errors are as in `SGD`.

    >>> optimizer = RMSprop(fp.EmbeddingBag(10, 4, sparse=True).parameters(), lr=1e-3)
    """

    _numbers = ("lr", "alpha", "eps", "weight_decay", "momentum")
    _rules = (rules.RmsProp,)
    _unsaved = ("defer",)
    _torch_function = staticmethod(rmsprop)
    _torch_states = ("square_avg", "grad_avg", "momentum_buffer")
    _torch_options = ("alpha", "eps", "momentum", "centered")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        seed: int = 0,
        defer: bool = False,
    ) -> None:
        super().__init__(params, _arguments(locals()))

    @staticmethod
    def _rule(group: Group, parameter: Tensor | None, step: int) -> rules.Rule:
        shared = _SIGNS[bool(group["maximize"])], group["weight_decay"], group["lr"]
        own = group["eps"], group["momentum"], bool(group["centered"])
        return rules.RmsProp(*shared, group["alpha"], 1 - group["alpha"], *own)


class Adam(RowOptimizer):
    """`torch.optim.Adam`, lazy on sparse gradients. Bias correction counts the parameter's steps.

    The state is ``exp_avg`` and ``exp_avg_sq``, shaped like the parameter. ``seed``, ``defer`` and
    errors are as in `SGD`.

    >>> optimizer = Adam(fp.EmbeddingBag(10, 4, sparse=True).parameters(), lr=1e-3)
    """

    _numbers = ("lr", "eps", "weight_decay")
    _rules = rules.Adam, rules.AmsGrad
    _unsaved = ("defer",)
    _torch_function = staticmethod(adam)
    _torch_states = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _torch_options = ("amsgrad", "eps", "fused")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        seed: int = 0,
        defer: bool = False,
    ) -> None:
        super().__init__(params, _arguments(locals()))

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not hasattr(group["betas"], "__len__") or len(group["betas"]) != 2:
            raise ValueError(f"betas must be two numbers, not {group['betas']!r}")
        check_number("betas[0]", group["betas"][0], below=1)
        check_number("betas[1]", group["betas"][1], below=1)

    @staticmethod
    def _rule(group: Group, parameter: Tensor | None, step: int) -> rules.Rule:
        lr, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
        step_size, correction = lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step)
        decay, keep = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
        rule = rules.AmsGrad if group["amsgrad"] else rules.Adam
        own = step_size, 1 - beta1, beta2, 1 - beta2, correction, group["eps"], keep
        return rule(_SIGNS[bool(group["maximize"])], decay, *own)

    def _torch_settings(self, group: Group) -> Group:
        own = dict(zip(("beta1", "beta2"), map(float, group["betas"]), strict=True))
        own["decoupled_weight_decay"] = group["decoupled_weight_decay"]
        return super()._torch_settings(group) | own


class AdamW(Adam):
    """`torch.optim.AdamW`, lazy on sparse gradients: only touched rows decay.

    The state is ``exp_avg`` and ``exp_avg_sq``, shaped like the parameter. ``seed``, ``defer`` and
    errors are as in `SGD`.

    >>> optimizer = AdamW(fp.EmbeddingBag(10, 4, sparse=True).parameters(), weight_decay=0.1)
    """

    _implied: ClassVar[Group] = {"decoupled_weight_decay": True}  # whatever a loaded state says

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int = 0,
        defer: bool = False,
    ) -> None:
        RowOptimizer.__init__(self, params, _arguments(locals()))


class FTRL(RowOptimizer):
    """FTRL-Proximal (McMahan et al., 2013), for each element::

        z += g - w·(√(n + g²) - √n) / lr
        n += g²
        w = 0 if |z| ≤ l1 else (sign(z)·l1 - z) / ((beta + √n) / lr + l2)

    A touched weight is computed from ``z`` and ``n`` alone, which start at 0. So the first step
    shrinks an initial weight by ``|g| / (beta + |g|)``; ``beta=0`` keeps it. The state is shaped
    like the parameter. A step with ``lr=0`` changes nothing. ``seed``, ``defer`` and errors are as
    in `SGD`.

    >>> optimizer = FTRL(fp.EmbeddingBag(10, 4, sparse=True).parameters(), l1=0.01)
    """

    _numbers = ("lr", "l1", "l2", "beta")
    _rules = (rules.Ftrl,)
    _implied = _OWN_FORMAT

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        l1: float = 0,
        l2: float = 0,
        beta: float = 1,
        *,
        maximize: bool = False,
        capturable: bool = False,
        seed: int = 0,
        defer: bool = False,
    ) -> None:
        super().__init__(params, _arguments(locals()))

    def _rule(self, group: Group, parameter: Tensor | None, step: int) -> rules.Rule | None:
        if group["lr"] == 0:
            return None
        own = 1 / group["lr"], group["l1"], group["l2"], group["beta"]
        return rules.Ftrl(_SIGNS[bool(group["maximize"])], 0, *own)
