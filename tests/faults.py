"""Cuts the package's code short at each place where an interrupt or a failed allocation can."""

import itertools
import os
import sys
from contextlib import contextmanager, suppress
from inspect import CO_GENERATOR
from pathlib import Path

import fused_pool as fp

PACKAGE = str(Path(fp.__file__).parent)
EXAMPLES = int(os.environ.get("FUSED_POOL_EXAMPLES", 200)) // 2


@contextmanager
def _watching(on_place):
    """Python handles signals on entering a function and after a native one, which may also fail."""

    def watch(frame, event, _):
        code = frame.f_code
        is_closing = event == "call" and code.co_flags & CO_GENERATOR  # which swallows errors
        if (
            event in ("call", "c_return")
            and code.co_filename.startswith(PACKAGE)
            and not is_closing
        ):
            on_place()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def at_each_place(make, action, handler):
    """Yields a new ``make()`` for each place in ``action`` of it, with ``handler`` run there.

    With fewer examples than places, it takes every few of them.
    """
    places, subject = [], make()
    with _watching(lambda: places.append(None)):
        action(subject)
    for place in range(0, len(places), -(-len(places) // EXAMPLES)):
        subject, countdown = make(), itertools.count(place, -1)
        with _watching(lambda x=subject, left=countdown: next(left) or handler(x)):
            action(subject)
        yield subject


def cut_short(make, action, error):
    def fail(_):
        raise error

    def caught(subject):
        with suppress(error):
            action(subject)

    return at_each_place(make, caught, fail)
