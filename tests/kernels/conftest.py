import pytest

from torch2xla.kernels.calls import Call


@pytest.fixture
def kernel_calls(monkeypatch):
    """The call of a kernel in each program that is lowered during the test."""
    made, run = [], Call.run

    def recording(call):
        made.append(call)
        return run(call)

    monkeypatch.setattr(Call, "run", recording)
    return made
