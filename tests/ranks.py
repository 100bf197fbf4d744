"""Runs a function on real processes, over gloo on loopback."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["fused_pool", "torch._dynamo", "torch.distributed.checkpoint"])


def _main(function, rank, world, folder, timeout, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    options = {"rank": rank, "world_size": world, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group("gloo", f"file://{folder}/store", **options)
    try:
        outcome = True, function(rank, world, *arguments)
    except BaseException:
        outcome = False, traceback.format_exc()
    torch.save(outcome, f"{folder}/{rank}")


def on_ranks(world, function, *arguments, timeout=60, dying=()):
    """Each rank's result of ``function(rank, world, *arguments)``."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(function, rank, world, folder, timeout, arguments) for rank in range(world)]
        processes = [context.Process(target=_main, args=job) for job in jobs]
        for process in processes:
            process.start()
        for process in processes:
            process.join(180)
            process.kill()
        living = [rank for rank in range(world) if rank not in dying]
        outcomes = [torch.load(f"{folder}/{rank}", weights_only=False) for rank in living]
    failures = [result for passed, result in outcomes if not passed]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]
