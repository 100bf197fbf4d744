"""An optimizer's *plan*: a cache of its checks, so that a step checks only what has changed."""

from operator import attrgetter
from typing import Any

from torch import Tensor

from .._weight import record

Group = dict[str, Any]

facts_of = attrgetter("shape", "dtype", "device")  # all that the checks of a tensor go by


class Slot:
    """One parameter's entry in a plan. It holds no state, which a program may move or free."""

    facts: list[Any] | None = None  # `facts_of` it and its state, when they last passed the checks
    is_queued = False  # a GPU steps it while the host goes on
    is_capturable = False  # the GPU also counts its steps
    skips: Any = None  # otherwise, a `Skips` for the steps that the GPU has skipped

    def __init__(self, parameter: Tensor, number: int) -> None:
        self.parameter, self.number, self.record = parameter, number, record.hold(parameter)


class GroupPlan:
    """One parameter group's entry in a plan. It is valid while the group has the same objects."""

    settings: tuple[Any, ...] = ()  # the group's values, once checked, if none can change in place
    names: tuple[str | None, ...] = ()  # of its rule's states; None for one that is not kept
    claims: tuple[record.Claim, ...] = ()
    is_capturable = False
    rate: Tensor | None = None  # the group's ``lr``, once that is on the device

    def __init__(self, group: Group, first_number: int, defaults: Group) -> None:
        self.group, self.parameters = group, list(group["params"])
        self.slots = [Slot(p, first_number + i) for i, p in enumerate(self.parameters)]
        self.adopt((), defaults)
        self.settings = ()

    def adopt(self, names: tuple[str | None, ...], defaults: Group) -> None:
        """Note what follows from the group's settings, which have been checked."""
        group = self.group
        chosen = defaults | group
        is_capturable = bool(chosen.get("capturable"))
        if (names, is_capturable) != (self.names, self.is_capturable):
            for slot in self.slots:
                slot.facts = None
        self.names, self.seed, self.is_capturable = names, chosen["seed"], is_capturable
        self.defers = chosen["defer"] or is_capturable  # a graph cannot write a sparse gradient
        # Claims tell backward to defer. Being out of date until the next step costs only speed.
        if self.defers != bool(self.claims):
            self.claims = tuple(record.claim(x.record) for x in self.slots if self.defers)
        own = (x for name, x in group.items() if not name.startswith("param"))
        is_fixed = all(x is self.rate or _is_fixed(x) for x in own)
        self.settings = tuple(group.values()) if is_fixed else ()


def _is_fixed(setting: Any) -> bool:
    if type(setting) is tuple:
        return all(map(_is_fixed, setting))
    return setting is None or isinstance(setting, int | float | str)
