import subprocess
import sys
import tempfile
import textwrap

import numpy as np
import torch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
HALVES = [torch.float16, torch.bfloat16]
MODES = ["sum", "mean", "sqrtn", "max"]

T = torch.tensor


def powers(dtype=torch.float32):
    """A table in which a sum shows which rows went into it."""
    return T([[1.0], [10.0], [100.0], [1000.0]], dtype=dtype, requires_grad=True)


def own(x):
    """A tensor, or a list or dict of them, with this rank's rows of each shard as a plain copy."""
    if isinstance(x, dict):
        return {key: own(value) for key, value in x.items()}
    if isinstance(x, list):
        return list(map(own, x))
    is_shard = hasattr(x, "_shard") or (hasattr(x, "_pending") and x._pending.shard())
    return x.to_local().detach().clone() if is_shard else x


def own_state(model):
    """A copy of this rank's part of a state dict."""
    state = own(model.state_dict(keep_vars=True))
    return {k: x.detach().clone() if isinstance(x, torch.Tensor) else x for k, x in state.items()}


def column(tensor):
    return own(tensor).to_dense().flatten().tolist()


def random_bags(lengths, rows):
    """Flat ids and B+1 offsets."""
    offsets = torch.cat([T([0]), torch.as_tensor(lengths).cumsum(0)])
    return torch.randint(rows, (int(offsets[-1]),)), offsets


def split(flat, offsets):
    return [part.numpy() for part in flat.detach().split(offsets.diff().tolist())]


def dequantised(bag):
    """A quantised table's rows in float64, from its bytes and without our code."""
    data, kind = bag.packed.numpy(), "<f4" if bag.bits == 8 else "<f2"
    levels, (scale, minimum) = data[:, : -bag.bits], data[:, -bag.bits :].copy().view(kind).T
    if bag.bits == 4:
        levels = np.stack([levels & 15, levels >> 4], 2).reshape(len(data), -1)
    rows = levels[:, : bag.embedding_dim] * scale[:, None].astype(float) + minimum[:, None]
    return torch.from_numpy(rows)


def same_bits(a, b):
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(
        *(x.detach().to_dense().view(integers) for x in (a, b))
    )


def run_python(*arguments, code=None, env=None, check=True):
    """Run a fresh interpreter outside the checkout."""
    command = [sys.executable, *map(str, arguments)]
    if code is not None:
        command += ["-c", textwrap.dedent(code)]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command, capture_output=True, text=True, env=env, cwd=folder, timeout=600
        )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
