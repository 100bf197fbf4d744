"""Lets an optimizer step on a GPU without a host sync, and lets CUDA graphs replay the step.

A parameter is *queued* if its back end works asynchronously. Such a step skips itself on the device
after bad input, which the host learns of only later.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends import default, faults
from .._backends.rules import Clock, Update
from .._core.bags import TABLE_DTYPES
from .._core.parts import Rows
from .._torch import PLAIN_TYPES
from ._plan import GroupPlan, Slot

HOW_TO_CAPTURE = (
    "Give it capturable=True and parameters on a GPU that the triton back end serves, take one "
    "step first, and capture the backward pass with the step"
)


def is_queued(parameter: Tensor) -> bool:
    """Whether a back end can step the parameter without the host's waiting for it."""
    is_plain = type(parameter) in PLAIN_TYPES and parameter.layout is torch.strided
    return is_plain and parameter.dtype in TABLE_DTYPES and default(parameter).is_queued


class Skips:
    """Corrects the host's count of a parameter's steps for those that the device has skipped."""

    def __init__(self, states: dict[Tensor, Any], parameter: Tensor) -> None:
        self.states, self.parameter = states, parameter
        with torch.inference_mode(False):
            self.clock = Clock(parameter.new_zeros((), dtype=torch.float64))
        self.steps = 0 if not states.get(parameter) else float("inf")  # since the state was made

    def forget_skipped_steps(self) -> None:
        assert self.clock.steps is not None
        if not (skipped := int(self.clock.steps)):
            return
        self.clock.steps.zero_()
        self.steps -= skipped
        if self.steps == 0:
            self.states.pop(self.parameter, None)
        elif "step" in (state := self.states.get(self.parameter, {})):
            state["step"].sub_(skipped)


def clock_of(
    plan: GroupPlan,
    slot: Slot,
    state: dict[str, Any],
    states: dict[Any, Any],
    rates: dict[Any, Tensor],
) -> Clock:
    """The clock for this step of a queued parameter.

    ``states`` has those of all the parameters, and ``rates`` collects this step's in float64.
    """
    device = slot.parameter.device
    if slot.is_capturable:
        if (plan, device) not in rates:
            rates[plan, device] = plan.group["lr"].to(device, torch.float64)
        return Clock(state["step"], rates[plan, device], float(plan.group.get("lr_decay", 0)))
    if faults.is_capturing(device):  # the host does not count replays
        return Clock(None)
    if slot.skips is None or slot.skips.clock.steps.device != device:
        slot.skips = Skips(states, slot.parameter)
    faults.watch().counters.add(slot.skips)
    return slot.skips.clock


def keep_rate(plan: GroupPlan, device: torch.device) -> None:
    """Make a group's rate a tensor on the device, which a scheduler changes and a graph reads."""
    if not (isinstance(lr := plan.group["lr"], Tensor) and lr.device == device):
        if faults.is_capturing(device):
            raise RuntimeError(f"this step cannot be captured in a CUDA graph. {HOW_TO_CAPTURE}")
        with torch.inference_mode(False):
            plan.group["lr"] = torch.full((), float(lr), dtype=torch.float64, device=device)
    plan.rate = plan.group["lr"]


def guard(updates: Sequence[Update], has_others: bool) -> None:
    """Raise now for any bad input so far, unless the whole step would skip itself on the device."""
    watch = faults.watch()
    if unchecked := watch.unchecked():
        devices = {x.clock and x.parameter.device for x in updates}
        if has_others or (devices and len(devices | unchecked) > 1):
            watch.settle()


def update_at_once(updates: Sequence[Update]) -> bool:
    """`Backend.update_at_once` for parameters on any devices."""
    by_device: dict[torch.device, list[Update]] = {}
    for update in updates:
        by_device.setdefault(update.parameter.device, []).append(update)
    # Declining must change nothing, so only the first device's batch may be one that can decline.
    batches = sorted(by_device.values(), key=_may_be_declined, reverse=True)
    if any(map(_may_be_declined, batches[1:])):
        return False
    for number, batch in enumerate(batches):
        if not (backend := default(batch[0].parameter)).update_at_once(batch):
            if number == 0:
                return False
            for update in batch:
                backend.update(update)
    return True


def _may_be_declined(updates: Sequence[Update]) -> bool:
    return any(x.clock is None or isinstance(x.grad, Rows) for x in updates)
