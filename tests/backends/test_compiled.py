"""What the compiler makes of the kernels' variants. The interpreter cannot show this."""

import json
import os
from pathlib import Path

import pytest
from helpers import run_python

pytestmark = pytest.mark.compiler

FILES = ["pool", "gather", "keep", "group", "accumulate", "dots", "update", "idle"]
# Folders with other releases of Triton, which the Makefile installs. "" is the environment's own.
RELEASES = ["", *os.environ.get("FUSED_POOL_TRITONS", "").split()]
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda x: Path(x).name or "own")


def run(script, *arguments, release="", **variables):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [release, env.get("PYTHONPATH")]))
    script = Path(__file__).with_name(script)
    return run_python("-Werror::FutureWarning", script, *arguments, env=env | variables).stdout


def compiled(*arguments, **how):
    return list(map(json.loads, run("compile_kernels.py", *arguments, **how).splitlines()))


def check(report):
    # Those that claim a row are on integers, and who wins makes no difference.
    assert report["atomics"] == 2 * (report["kernel"] == "_catch_up"), report
    assert report["spilled"] == 0, report
    assert report["registers"] <= 168, report
    if report.get("LANES", 1) > 1 and not report.get("BITS"):
        assert report["wide loads"] > 0, report
    if report["kernel"] in ("_pool_one", "_pool_many", "_gather"):
        check_forward(report)


def check_forward(report):
    """Whatever layout Triton picks, a thread's loop only loads its own vectors and adds them."""
    assert report["exchanges in loops"] == 0, report
    if report["BITS"]:
        assert str(max(report["LANES"] * report["BITS"] // 8, 1)) in report["loads"], report
    elif report["LANES"] > 1:
        assert report["in flight"] >= report["AHEAD"], report


def test_debugging_does_not_assert_on_the_overflow_in_hashes():
    reports = compiled(80, "sample", "update", TRITON_DEBUG="1")
    assert {(x["assertions"], x["enable_fp_fusion"]) for x in reports} == {(0, True)}


@every_release
def test_a_sample_of_every_kernel(release):
    reports = compiled(90 if release else 80, "sample", *FILES, release=release)
    assert len({report["kernel"] for report in reports}) == 12
    for report in reports:
        check(report)


@pytest.mark.exhaustive
@every_release
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant(release, name, capability):
    for report in compiled(capability, "all", name, release=release):
        check(report)


@every_release
def test_a_direct_launch_passes_what_tritons_own_does(release):
    assert run("launch_kernel.py", release=release).strip() == "alike"
