"""A torch that lacks some of its private names."""

import re
from pathlib import Path

import pytest
from helpers import run_python

import fused_pool as fp

# torch itself still needs the names, so they are hidden only from our search for them.
HIDE = """
import pkgutil, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve("torch.gone" if {hidden} else name)
import fused_pool as fp, fused_pool.__main__ as main
pkgutil.resolve_name = resolve
main._report()
"""
TRAIN = """
theirs, ids = torch.nn.EmbeddingBag(9, 4), torch.tensor([[1, 2], [2, 5]])
ours = fp.EmbeddingBag.from_pretrained(theirs.weight.detach().clone(), freeze=False, sparse=True)
both, steps = fp.EmbeddingBagCollection({"a": ours}), []
for other, table, rule in (lambda x: both({"a": x}), ours, fp.optim), (theirs, theirs, torch.optim):
    optimizer = rule.SGD(table.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    (table(ids) * other(ids + 1)).sum().backward()
    optimizer.step()
torch.testing.assert_close(ours.weight, theirs.weight)
assert len(steps) == 2
"""
SOURCE = Path(fp.__file__).with_name("_torch.py").read_text()
SHORTCUTS = [f"torch.{x}" for x in re.findall(r'_find\(\s*"(\S+)",', SOURCE) if "cuda" not in x]


@pytest.mark.parametrize("keeps_eager", [False, True])
def test_missing_names_turn_shortcuts_off_and_are_reported(keeps_eager):
    eager = "transforms_active", "dispatch_stack", "current_level"
    hidden = [x for x in SHORTCUTS if not (keeps_eager and x.endswith(eager))]
    report = run_python(code=HIDE.format(hidden=f"name in {hidden}") + TRAIN).stdout
    assert len(hidden) > 10 and "shortcuts: some are off" in report
    assert all(name.replace(":", ".") in report for name in hidden)


def test_no_private_name_is_needed_to_import_and_serve():
    code = """
import pytest
table, ids = torch.ones(2, 1), torch.tensor([[0, 1]])
with pytest.raises(NotImplementedError, match="this needs torch._C._AutoDispatchBelowAutograd"):
    fp.embedding_seq_pool(ids, table)
with torch.inference_mode():
    assert fp.embedding_seq_pool(ids.clone(), table.clone()).tolist() == [[2]]
"""
    run_python(code=HIDE.format(hidden="name.startswith('torch.')") + code)


def test_this_torch_has_every_shortcut():
    assert fp._torch.turned_off == {}
