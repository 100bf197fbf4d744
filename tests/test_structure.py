"""Imports run one way, torch's private names stay in one file, and pickles name known paths."""

import ast
import inspect
import io
import pickle
import pickletools
import re
from pathlib import Path

import pytest
import torch
from release import programs

import fused_pool as fp

PACKAGE = Path(fp.__file__).parent
SOURCES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
# A part may import only from those before it.
ORDER = """
    _C _torch _extension _core _backends _weight _grad _pool _index _functional _tables _ddp optim
    _fuse distributed sync testing _old_names __init__ __main__
"""
STORED_MODULES = """
    _backends _backends.faults _extension _functional _fuse.fusion _grad.eviction
    _tables.collection _tables.convert
    _tables.hashed _tables.plain _tables.quantize _tables.quantized
    _ddp.average distributed._checkpoint distributed._model
    optim._clip optim._optimizers sync._publisher sync._subscriber
"""


def imported_parts(path):
    package = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, ast.ImportFrom) and node.level == len(package) + 1:
            yield from [node.module.split(".")[0]] if node.module else (x.name for x in node.names)


def test_imports_run_one_way():
    order = ORDER.split()
    for path in SOURCES:
        own = order.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert set(imported_parts(path)) - {"__version__"} <= set(order[:own]), path


def own_names():
    """What the package defines, and what Python and the extension do."""
    names = {"_replace", "_asdict", *(path.stem for path in SOURCES)}
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(getattr(node, "attr", None) or node.id)
    # Having one of our own does not excuse a use of torch's.
    holders = torch.Tensor, torch.nn.Module(), torch.optim.SGD([torch.ones(1)])
    theirs = {name for holder in holders for name in dir(holder)}
    return names - (theirs - {"_apply", "_save_to_state_dict", "_load_from_state_dict"})


def private_names(tree, own):
    """Those that are imported from another package, read as attributes, or asked for by name."""
    for node in ast.walk(tree):
        found = []
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            paths = getattr(node, "module", ""), *(x.name for x in node.names)
            yield from (x for x in ".".join(paths).split(".") if re.match("_[^_]", x))
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch\.[\w.]+", ast.unparse(node)):
            yield from re.findall("^_[^_].*", node.attr)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "ops":
            found = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            found = [str(getattr(node.args[1], "value", ""))]
        yield from (x for x in found if re.match("_[^_]", x) and x not in own)


def test_only_one_file_knows_torchs_private_names():
    own = own_names()
    found = {
        path.name: names for path in SOURCES if (names := {*private_names(SOURCES[path], own)})
    }
    assert found.keys() == {"_torch.py"}, found


@pytest.mark.parametrize(
    "code",
    [
        "grad._indices()",
        "module._modules",
        "torch._check(True)",
        "from torch.autograd.function import _SingleLevelFunction",
        "import torch._dynamo",
        "getattr(tensor, '_version')",
    ],
)
def test_private_names_are_found(code):
    assert list(private_names(ast.parse(code), own_names()))


def test_public_names_are_listed_and_documented():
    for module in (fp, fp.optim, fp.distributed, fp.sync):
        public = {name for name in vars(module) if not name.startswith("_")} - {"testing"}
        assert public == set(module.__all__)
        for value in (getattr(module, name) for name in public):
            assert vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__


def test_public_things_are_where_they_say():
    """Tools find source, and tell private classes from public ones, by ``__module__``."""
    for name, value in programs.public_values().items():
        if ".testing." not in name:  # whose strategies hypothesis has rewritten
            assert re.search(f"(class|def) {name.rpartition('.')[2]}", inspect.getsource(value))
    assert "._" in fp.optim.AdamW.__module__


def test_pickles_name_only_the_paths_that_must_go_on_loading():
    """To move one of these after a release, give its old path to `_old_names.MOVED`."""
    names = [x for x in (*programs.TRAINED, *programs.QUANTISED) if x != "subclass"]
    pairs = list(map(programs.build, names))
    for name, pair in zip(names, pairs, strict=True):
        programs.run(name, *pair, range(1))
    public = {k: x for k, x in programs.public_values().items() if ".testing." not in k}
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(programs.plain()))
    data = pickle.dumps((pairs, public, graph), protocol=2)
    named = {
        x.replace(" ", ".")
        for op, x, _ in pickletools.genops(io.BytesIO(data))
        if op.name == "GLOBAL"
    }
    modules = {x.rpartition(".")[0] for x in named if x.startswith("fused_pool")}
    assert {x.removeprefix("fused_pool.") for x in modules} == set(STORED_MODULES.split())
    assert re.findall(r"fused_pool\w+", graph.code.partition("def forward")[2]) == [
        "fused_pool__tables_driver__forward"
    ]
