from types import SimpleNamespace

import jax
import pytest

from torch2xla.runtime.devices import transfer


@pytest.fixture
def remote():
    """A device that torch cannot see."""
    return jax.devices("cpu")[1]


@pytest.fixture
def traffic(monkeypatch):
    """The size in bytes of each copy to and from a device."""
    moved = SimpleNamespace(sent=[], received=[])
    send, receive = transfer.send, transfer.receive

    def counted_send(tensor, *args):
        moved.sent.append(tensor.nbytes)
        return send(tensor, *args)

    def counted_receive(array, into):
        moved.received.append(into.nbytes)
        return receive(array, into)

    def clear():
        moved.sent.clear()
        moved.received.clear()

    monkeypatch.setattr(transfer, "send", counted_send)
    monkeypatch.setattr(transfer, "receive", counted_receive)
    moved.clear = clear
    return moved
