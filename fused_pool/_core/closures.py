"""Lets an optimizer's pre-hook act after the closure that the step was given."""

from collections.abc import Callable
from typing import Any


def closure_of(args: Any, kwargs: Any) -> Any:
    """The closure among a step's arguments, of which the first is the optimizer, or None."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def followed_by(action: Callable[[], None], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A step's arguments, with a closure that calls the old one, if any, and then ``action``."""
    closure = closure_of(args, kwargs)

    def both() -> Any:
        loss = None if closure is None else closure()
        action()
        return loss

    if len(args) > 1:
        return (args[0], both, *args[2:]), kwargs
    return args, kwargs | {"closure": both}
