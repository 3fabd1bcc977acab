import pytest

from torch2xla.runtime.sizes import ports


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    monkeypatch.setattr(ports, "IS_POISONED", True)
