"""Runs a script as one rank, and fails unless `destroy_process_group` ends gloo's threads.

A thread that is left aborts or hangs the exit, but only in the rare run in which it is late.
"""

import contextlib
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist


def gloo_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            names.append((task / "comm").read_text().strip())
    return [name for name in names if "gloo" in name]


def destroy_and_check(destroy=dist.destroy_process_group):
    assert gloo_threads()
    destroy()
    deadline = time.monotonic() + 10  # Linux lists a joined thread for a moment longer
    while left := gloo_threads():
        assert time.monotonic() < deadline, f"something still holds the group: {left}"
        time.sleep(0.01)


if __name__ == "__main__":
    del sys.argv[0]
    with mock.patch.object(dist, "destroy_process_group", side_effect=destroy_and_check) as spy:
        runpy.run_path(sys.argv[0], run_name="__main__")
    spy.assert_called_once()
