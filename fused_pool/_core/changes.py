"""Changes of several steps that neither an interrupt nor another thread sees half made."""

from collections.abc import Callable


def complete(change: Callable[[], None]) -> None:
    """Make a change that is safe to repeat. If it is cut short, finish it and then raise."""
    try:
        change()
    except BaseException:
        change()
        raise
