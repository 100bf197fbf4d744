"""Imports run one way, and the public names are the intended ones."""

import ast
import inspect
from pathlib import Path

import fused_pool as fp

PACKAGE = Path(fp.__file__).parent
# A module may import only from those before it.
ORDER = """
    _C _bags _packed _rules _extension _checks _faults _forms _listing _id_map _owners _ranks
    _backends _gradients _merging _onnx _ops _derivatives _autograd _eager _functional
    _modules _hashed _quantized _collection optim distributed testing __init__ __main__
"""


def imported_parts(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == len(package) + 1:
            yield from [node.module.split(".")[0]] if node.module else (x.name for x in node.names)


def test_imports_run_one_way():
    order = ORDER.split()
    for path in PACKAGE.rglob("*.py"):
        own = order.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert set(imported_parts(path)) - {"__version__"} <= set(order[:own]), path


def test_public_names_are_listed_and_documented():
    for module in (fp, fp.optim, fp.distributed):
        public = {name for name in vars(module) if not name.startswith("_")} - {"testing"}
        assert public == set(module.__all__)
        for value in (getattr(module, name) for name in public):
            assert vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
