"""``python -m fused_pool``: what is installed, and what can run here."""

import platform

import numpy
import torch

from . import __version__, _extension, _torch
from ._backends import BACKENDS


def _report() -> None:
    print(f"fused_pool {__version__}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"NumPy {numpy.__version__}")
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    supported = ", ".join(_extension.supported_isas())
    print(f"instruction set: {_extension.active_isa()} (this processor runs {supported})")
    print("back ends:")
    for name, backend in BACKENDS.items():
        reason = backend.unavailable()
        print(f"  {name:8} {f'unavailable: {reason}' if reason else 'available'}")
    print(f"shortcuts: {'some are off' if _torch.turned_off else 'all on'}")
    for shortcut, names in _torch.turned_off.items():
        print(f"  {shortcut}: off, since this torch lacks {', '.join(names)}")


if __name__ == "__main__":
    _report()
