"""How a kernel on a device reports bad input: it sets a flag, which the host reads now or later.

Each thread has three flags on each device, which stay set until the host has read them. A step
skips itself while either of the first two is set, so no weight takes the results of bad input.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch
from .._core import errors
from .._core.bags import Bags
from .._core.checks import checked_entries
from .._core.closures import closure_of, followed_by

Suspect = tuple[Bags, int, int]  # a call's bags, and its table's rows and width

BAD_BOUNDS, BAD_ID, SKIPPED_STEP = range(3)  # the flags
_REMEMBERED = 16  # deferred calls whose ids are kept, to word the error

is_in_use = False  # whether any kernel has been given flags


class Counter(Protocol):
    """A host-side count of steps, which must be corrected for those that the device skipped."""

    def forget_skipped_steps(self) -> None: ...


class Watch:
    """One thread's flags, and what the host has done since it last read them."""

    def __init__(self) -> None:
        self.depth = 0  # of `deferred_checks` blocks
        self.flags: dict[torch.device, Tensor] = {}
        self.unread: set[torch.device] = set()
        self.calls: deque[Sequence[Suspect]] = deque(maxlen=_REMEMBERED)
        self.counters = weakref.WeakSet[Counter]()

    def flags_on(self, device: torch.device) -> Tensor:
        """The flags for a kernel that is about to be launched."""
        global is_in_use
        if is_capturing(device):
            if device not in self.flags:
                raise RuntimeError(_HOW_TO_CAPTURE)
            captured.add((self, device))
        elif device not in self.flags:
            is_in_use = True
            with torch.inference_mode(False):  # a copy from the host is done for every stream
                self.flags[device] = torch.tensor([0, 0, 0], dtype=torch.int32, device=device)
        if self.depth:
            self.unread.add(device)
        return self.flags[device]

    def flags_for_call(self, calls: Sequence[Suspect], device: torch.device) -> Tensor:
        """The flags for a lookup. Outside `deferred_checks`, the caller must then `check`."""
        if self.depth:
            self.calls.append(calls)
        elif is_capturing(device):
            raise RuntimeError(_HOW_TO_CAPTURE)
        return self.flags_on(device)

    def check(self, device: torch.device, calls: Sequence[Suspect] = ()) -> None:
        """Wait for the current stream, and `report`."""
        self.report(self.flags[device].tolist(), device, calls)

    def report(self, flags: Sequence[int], device: torch.device, calls: Sequence[Suspect]) -> None:
        """Raise if the flags that were read show a fault, after which the device is usable."""
        if not (flags[BAD_BOUNDS] or flags[BAD_ID]):
            return
        calls = [*(call for several in self.calls for call in several), *calls]
        self.calls.clear()
        _synchronize(device)
        for counter in list(self.counters):
            counter.forget_skipped_steps()
        self.flags[device].zero_()
        _synchronize(device)
        explain(flags[BAD_BOUNDS], flags[BAD_ID], calls)

    def unchecked(self) -> set[torch.device]:
        """The devices that may have a fault to report. The host does not see a graph's replays."""
        return self.unread | {device for whose, device in tuple(captured) if whose is self}

    def is_unsettled(self) -> bool:
        """Whether a step that is queued now may skip itself."""
        return bool(self.depth or self.unchecked())

    def settle(self) -> None:
        """Wait for the calls whose checks were put off, and raise for a fault in any."""
        for device in self.unchecked():
            if not is_capturing(device):
                self.unread.discard(device)
                _synchronize(device)
                self.check(device)


class _Own(threading.local):
    def __init__(self) -> None:
        self.watch = Watch()


_own = _Own()
# A graph keeps the addresses that it captured, so these flags live for as long as the process.
captured: set[tuple[Watch, torch.device]] = set()
_HOW_TO_CAPTURE = (
    "to capture a call in a CUDA graph, make it once beforehand in the same thread, and capture it "
    "inside fused_pool.deferred_checks()"
)


def watch() -> Watch:
    """This thread's watch."""
    return _own.watch


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the kernels may be on any stream


def is_capturing(device: torch.device) -> bool:
    """Whether the device's current stream is being captured in a CUDA graph."""
    if device.index is None or device.type != "cuda":
        return False
    if device.index == _torch.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def may_wait(device: torch.device) -> bool:
    """Whether the host may sync with the device: outside `deferred_checks` and any capture."""
    return not (watch().depth or is_capturing(device))


def new_flags(device: torch.device) -> Tensor:
    """Flags for one kernel alone, which no step heeds."""
    return torch.zeros(3, dtype=torch.int32, device=device)


def explain(bad_bounds: int, bad_id: int, calls: Sequence[Suspect]) -> None:
    """Raise the error that names the culprit, if either flag is set."""
    if not (bad_bounds or bad_id):
        return
    for call in calls:
        checked_entries(*call)
    where = "in a replayed graph or an earlier call; repeat it outside deferred_checks() for more"
    if bad_bounds:
        raise errors.ValueError(f"offsets or lengths were wrong {where}")
    raise errors.IndexError(f"an id was outside its table {where}")


def _before_other_steps(optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Sync and raise before an optimizer that ignores the flags, or it would step on NaN."""
    if not (own := watch()).depth or getattr(optimizer, "_heeds_flags", False):
        return None
    own.settle()
    return followed_by(own.settle, args, kwargs) if callable(closure_of(args, kwargs)) else None


@contextmanager
def _for_training() -> Iterator[None]:
    """Keep backward in this thread, which has the flags, and guard other optimizers' steps."""
    with (
        torch.autograd.set_multithreading_enabled(False),
        register_optimizer_step_pre_hook(_before_other_steps) as hook,
    ):
        _torch.hooks_for_others.add(hook.id)
        try:
            yield
        finally:
            _torch.hooks_for_others.discard(hook.id)


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Report bad ids, offsets and lengths on leaving the block, and not in each call.

    Inside it, this thread's lookups on the ``triton`` back end do not wait for the GPU, and can be
    captured in a CUDA graph. With ``defer=True``, neither do backward, clipping and the step. A bag
    with bad input gives NaN, and from then on the optimizers of `fused_pool.optim` change nothing.
    Any other optimizer waits and raises before it steps. Faults in replayed graphs are reported
    too. Other back ends still raise at once.

    Raises:
        IndexError: an id was outside its table.
        ValueError: an offset or length was wrong.

    >>> with deferred_checks():
    ...     out = fp.EmbeddingBag(10, 4)(torch.tensor([[1, 2]]))
    """
    own = watch()
    own.depth += 1
    try:
        with _for_training() if torch.is_grad_enabled() else nullcontext():
            yield
    except BaseException:
        with suppress(IndexError, ValueError):  # the error on its way is the one to see
            _leave(own)
        raise
    _leave(own)


def _leave(own: Watch) -> None:
    own.depth -= 1
    if own.depth:
        return
    try:
        own.settle()
    finally:
        own.calls.clear()
    for other in {whose for whose, _ in tuple(captured)} - {own}:
        if not other.depth:
            other.settle()
