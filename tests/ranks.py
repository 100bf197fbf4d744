"""Runs a function on real processes, over gloo on loopback.

The processes are reused, each time with a new process group. After a failure they are not.
"""

import atexit
import functools
import gc
import importlib
import inspect
import io
import multiprocessing
import os
import tempfile
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["fused_pool", "torch._dynamo", "torch.distributed.checkpoint"])
_idle = []  # processes, each with its end of a pipe


def _run(function, rank, world, folder, timeout, arguments):
    torch.manual_seed(0)
    options = {"rank": rank, "world_size": world, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group("gloo", f"file://{folder}/store", **options)
    try:
        with warnings.catch_warnings():
            outcome = True, function(rank, world, *arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    torch.save(outcome, data := io.BytesIO())
    return outcome[0], data.getvalue()


def _serve(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()  # so that collecting takes no time
    while True:
        passed, data = _run(*pipe.recv())
        pipe.send_bytes(data)
        if not passed:  # which ends the others' wait for it
            os._exit(1)
        pipe.recv()  # all the ranks are done
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()


def _start():
    ours, theirs = context.Pipe()
    (process := context.Process(target=_serve, args=(theirs,))).start()
    theirs.close()
    return process, ours


def _end(workers):
    for process, _ in workers:
        process.kill()
        process.join()


def _outcome(pipe):
    if not pipe.poll(180):
        return False, "a rank hangs"
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)


def on_ranks(world, function, *arguments, timeout=60, dying=(), alone=False):
    """Each rank's result of ``function(rank, world, *arguments)``.

    A function that changes its process, as trainers do, needs to be ``alone`` in it.
    """
    workers = [_idle.pop() if _idle and not alone else _start() for _ in range(world)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            for rank, (_, pipe) in enumerate(workers):
                pipe.send((function, rank, world, folder, timeout, arguments))
            outcomes = [_outcome(workers[rank][1]) for rank in range(world) if rank not in dying]
            failures = [result for passed, result in outcomes if not passed]
            assert not failures, "\n".join(failures)
            while workers and not (dying or alone):
                workers[-1][1].send(None)
                _idle.append(workers.pop())
    finally:
        _end(workers)
    return [result for _, result in outcomes]


def scenario(world=2, **options):
    """Makes a test of ``function(rank, ...)``. Its other arguments are fixtures and parameters."""

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            name = function.__module__, function.__name__
            on_ranks(world, _unwrapped, *name, arguments, **{"timeout": 20} | options)

        _, *rest = (signature := inspect.signature(function)).parameters.values()
        test.__signature__ = signature.replace(parameters=rest)
        return test

    return decorate


def _unwrapped(rank, world, module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(rank, **arguments)


atexit.register(_end, _idle)
