"""A call that a release accepted still binds in the same way."""

import json
from pathlib import Path

import pytest

from release import programs

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def test_signatures_only_gain_optional_parameters(release):
    present = programs.interface()
    for name, released in json.loads((release / "signatures.json").read_text()).items():
        positional = [p for p in released if p[1].startswith("POSITIONAL")]
        assert present[name][: len(positional)] == positional, name
        assert all(p in present[name] for p in released), name
        assert all(p[2] is not None for p in present[name] if p not in released), name


def test_schemas_stay(release):
    assert programs.schemas() == (release / "schemas.txt").read_text().splitlines()
