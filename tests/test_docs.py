"""The code in the manual and in the docstrings runs, and the manual's links lead somewhere."""

import doctest
import os
import re
from pathlib import Path

import pytest
import torch
from helpers import run_python
from ranks import on_ranks
from release.programs import public_values

import fused_pool as fp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, kind="python"):
    return "".join(re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.DOTALL))


def test_code_in_the_manual_runs():
    assert blocks(PAGES[0])
    run_python(code="\n".join(f"exec({blocks(x)!r}, {{}})" for x in PAGES if x != TUTORIAL))


def test_the_tutorial_runs_without_a_warning_and_prints_what_it_shows(tmp_path, capsys, recwarn):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        exec(blocks(TUTORIAL), {})
    assert capsys.readouterr().out == blocks(TUTORIAL, "text") and not recwarn.list


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert anchor in anchors, (page.name, path, anchor)


def _run_docstrings(rank, world, folder):
    os.chdir(folder)
    for name, value in public_values().items():
        names, report = {"torch": torch, "fp": fp, name.rpartition(".")[2]: value}, []
        examples = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, 0)
        failed, tried = doctest.DocTestRunner().run(examples, out=report.append)
        assert tried and not failed, "".join(report) or f"{name} has no example"


def test_every_public_docstring_has_an_example_that_runs(tmp_path):
    on_ranks(1, _run_docstrings, tmp_path)
