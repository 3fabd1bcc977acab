import pytest
import torch
from torch import nn

from tests.converters.layers.parity import assert_parity, compiled, outputs_and_gradients, randn
from torch2xla.capture import recurrent

aten = torch.ops.aten

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "projected_lstm": lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False),
}


@pytest.fixture(autouse=True)
def traced_rnns():
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


@pytest.mark.parametrize("name", LAYERS)
def test_matches_eager(name):
    assert_parity(LAYERS[name](), randn(5, 2, 3))


def test_dropout_between_layers_is_applied():
    lstm, x = nn.LSTM(3, 4, 2, dropout=0.5), randn(5, 2, 3)
    fast = compiled(lstm)
    with torch.no_grad():
        assert not torch.equal(fast(x)[0], fast(x)[0])
        lstm.eval()
        torch.testing.assert_close(fast(x), lstm(x))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_layer_op_also_runs_in_pytorch(cell):
    layer = LAYERS[cell]()

    def run(fn, x, h):
        hidden = [h, h * 2] if cell == "lstm" else h
        return fn(
            x, hidden, list(layer.parameters()), True, layer.num_layers, 0.0, True, True, False
        )

    args = randn(5, 2, 3), randn(2 * layer.num_layers, 2, 4)
    actual, expected = (
        outputs_and_gradients(lambda *a, fn=fn: run(fn, *a), args, True, list(layer.parameters()))
        for fn in (getattr(recurrent, cell), getattr(torch, cell))
    )
    torch.testing.assert_close(actual, expected)


def test_mkldnn_layer():
    def layer(x, h, c, *weights):
        settings = True, [], 2, 4, 1, True, False, False, True
        return aten.mkldnn_rnn_layer(x, *weights, h, c, *settings)[:3]

    weights = randn(16, 3), randn(16, 4), randn(16), randn(16) * 2
    assert_parity(layer, randn(5, 2, 3), randn(2, 4), randn(2, 4).flip(0), *weights)
