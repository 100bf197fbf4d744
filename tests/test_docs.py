"""The code in the manual and in the docstrings runs."""

import doctest
import os
import re
from pathlib import Path

import torch
from helpers import run_python
from ranks import on_ranks
from release.programs import public_values

import fused_pool as fp

ROOT = Path(__file__).parent.parent


def test_code_in_the_manual_runs():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    samples = [re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in pages]
    assert samples[0]
    run_python(code="\n".join(f"exec({''.join(page)!r}, {{}})" for page in samples))


def _run_docstrings(rank, world, folder):
    os.chdir(folder)
    for name, value in public_values().items():
        names, report = {"torch": torch, "fp": fp, name.rpartition(".")[2]: value}, []
        examples = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0)
        failed, tried = doctest.DocTestRunner().run(examples, out=report.append)
        assert tried and not failed, "".join(report) or f"{name} has no example"


def test_every_public_docstring_has_an_example_that_runs(tmp_path):
    on_ranks(1, _run_docstrings, tmp_path)
