"""Compiles variants of the Triton kernels for one architecture, and prints a report of each.

It needs no GPU, and a process in which TRITON_INTERPRET is not set.
"""

import importlib
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

KINDS = {tl.int64: "i64", tl.float64: "fp64", tl.constexpr: "constexpr"}
EXCHANGE = r"shfl\.sync|redux\.sync|st\.shared|stmatrix"  # how threads pass values to each other
USE = r"\b(?:[FDH]ADD|[FDH]FMA|FMUL|FSETP|BRA)"


def bytes_of(load):
    count, bits = re.search(r"(?:\.v(\d))?\.[a-z](\d+)$", load).groups()
    return int(count or 1) * int(bits) // 8


def report(kernel, settings, capability):
    signature = {n: KINDS[kind] for n, kind in kernel.fn.__annotations__.items() if n != "return"}
    constants = {name: value for name, value in settings.items() if name in signature}
    options = {name: value for name, value in settings.items() if name not in signature}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", capability, 32),
        options=options | {"debug": triton.knobs.runtime.debug},
    )
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True)
    ptx = compiled.asm["ptx"]
    # LLVM's comment on each basic block says whether it is in a loop.
    blocks = re.split(r"(?m)^(?=\$L__BB\d+_\d+:|// %bb\.)", ptx)
    loops = "".join(x for x in blocks if "Loop" in "".join(x.splitlines()[:2]))
    return {
        "kernel": kernel.__name__,
        **{name: x if isinstance(x, int) else str(x) for name, x in settings.items()},
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": compiled.metadata.shared,
        "wide loads": len(re.findall(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        "loads": Counter(map(bytes_of, re.findall(r"ld\.global(\S*)", ptx))),  # by their bytes
        # The most 16-byte loads that a thread issues before it must have a value.
        "in flight": max(x.count("LDG.E.128") for x in re.split(USE, sass)),
        "exchanges": len(re.findall(EXCHANGE, ptx)),
        "exchanges in loops": len(re.findall(EXCHANGE, loops)),
        "wide stores": len(re.findall(r"st\.global\S*\.(?:v4\.b32|v2\.b64)", ptx)),
        "assertions": ptx.count("__assertfail"),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


def sample(variants, seed):
    """A few, among which each kernel has each value of each of its settings."""

    def values(variant):
        return {(variant.function.__name__, name, str(x)) for name, x in variant.settings.items()}

    variants, missing = random.Random(seed).sample(variants, len(variants)), set()
    missing.update(*map(values, variants))
    while missing:
        yield (best := max(variants, key=lambda variant: len(values(variant) & missing)))
        missing -= values(best)


if __name__ == "__main__":
    capability, which, *names = sys.argv[1:]
    for name in names:
        variants = importlib.import_module(f"fused_pool._backends.triton.{name}").VARIANTS
        for x in variants if which == "all" else sample(variants, capability):
            print(json.dumps(report(x.function, x.settings, int(capability))), flush=True)
