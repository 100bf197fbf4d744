"""What an optimizer has checked of its groups and parameters, and need not check at every step."""

from operator import attrgetter
from typing import Any

from torch import Tensor

from .._weight import record

Group = dict[str, Any]

facts_of = attrgetter("shape", "dtype", "device")  # all that the checks of a tensor go by


class Slot:
    """One parameter of a plan. It holds none of its state, which a program may move or free."""

    __slots__ = (
        "axes",
        "claim",
        "counts",
        "facts",
        "is_inference",
        "is_plain",
        "number",
        "parameter",
        "record",
    )

    def __init__(self, parameter: Tensor, number: int) -> None:
        self.parameter, self.number = parameter, number  # its place among all
        self.record = record.hold(parameter)
        self.claim: record.Claim | None = None
        self.facts: list[Any] | None = None  # of it and its state, when they were last found fit
        self.counts = False  # its state has the number of steps
        self.axes, self.is_inference, self.is_plain = 0, False, False


class GroupPlan:
    """One group of a plan. It is current while the group has the very same objects."""

    def __init__(self, group: Group, first_number: int) -> None:
        self.group, self.parameters = group, list(group["params"])
        self.slots = [Slot(p, first_number + i) for i, p in enumerate(self.parameters)]
        self.settings: tuple[Any, ...] = ()  # the group's values, if none can change in place
        self.names: tuple[str | None, ...] = ()  # of its rule's states; None for one not kept
        self.kept: tuple[str, ...] = ()
        self.defers = False
        self.seed = 0

    def claim(self, defers: bool) -> None:
        """Tell backward whether to defer the gradients. Being out of date costs only speed."""
        if defers != self.defers:
            for slot in self.slots:
                slot.claim = record.claim(slot.record) if defers else None
            self.defers = defers

    def adopt(self, names: tuple[str | None, ...], seed: int) -> None:
        """Note that the group's settings have been checked, and what follows from them."""
        if names != self.names:
            for slot in self.slots:
                slot.facts = None
        self.kept, self.names, self.seed = tuple(filter(None, names)), names, seed
        values = self.group.values()
        is_fixed = all(_is_fixed(x) for k, x in self.group.items() if not k.startswith("param"))
        self.settings = tuple(values) if is_fixed else ()


def _is_fixed(setting: Any) -> bool:
    if type(setting) is tuple:
        return all(map(_is_fixed, setting))
    return setting is None or isinstance(setting, int | float | str)


def make_plan(groups: list[Group]) -> list[GroupPlan]:
    plan, count = [], 0
    for group in groups:
        plan.append(GroupPlan(group, count))
        count += len(group["params"])
    return plan


def check_distinct(parameters: list[Tensor]) -> None:
    if len({*map(id, parameters)}) != len(parameters):
        raise ValueError(
            "a parameter is listed twice, as a tied weight can be, and would be stepped twice; "
            "list each once, as model.parameters() does"
        )
