"""Cuts the package's code short at each place where an interrupt or a failed allocation can."""

import os
import sys
from contextlib import contextmanager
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


def cut_short(make, action, error):
    """Yields a new ``make()`` for each place in ``action`` of it, cut short there by ``error``.

    With fewer examples than places, it takes every few of them.
    """
    places, subject = [], make()
    with _watching(lambda: places.append(None)):
        action(subject)
    for place in range(0, len(places), -(-len(places) // EXAMPLES)):
        subject, countdown = make(), iter(range(place, -1, -1))

        def count(countdown=countdown):
            if next(countdown) == 0:
                raise error

        try:
            with _watching(count):
                action(subject)
        except error:
            pass
        except RuntimeError as caught:  # as load_state_dict reports whatever it catches
            assert "not loaded" in str(caught)
        yield subject
