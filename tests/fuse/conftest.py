import pytest

from fused_pool._weight import gain


@pytest.fixture
def any_size(monkeypatch):
    """Tables of any size count as large."""
    monkeypatch.setattr(gain, "_LARGE_ON_CPU", 1)
    monkeypatch.setattr(gain, "_LARGE_ON_GPU", 1)
