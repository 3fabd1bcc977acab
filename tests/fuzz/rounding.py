"""How far float32's rounding can move a program's results, measured in float64."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fuzz.observe import observe

_ARITHMETIC = """add sub mul div sum mean var cumsum mm bmm mv dot cos sin tanh sigmoid log
    _softmax _log_softmax _softmax_backward_data _log_softmax_backward_data tanh_backward
    sigmoid_backward scatter_add index_put index_add"""
ARITHMETIC = {getattr(torch.ops.aten, name) for name in _ARITHMETIC.split()}
TRIALS = 4
# A few trials see about one standard deviation of the error, and a sweep makes many comparisons.
MARGIN = 8


class _Jitter(TorchDispatchMode):
    """Moves each operand of arithmetic by about one float32 rounding."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in ARITHMETIC:
            args = [self._moved(a) if _is_float(a) else a for a in args]
        return op(*args, **(kwargs or {}))

    def _moved(self, t):
        noise = torch.randn(t.shape, generator=self.generator).double()
        # Autograd has planned its views for the strides that eager would give.
        return t.clone().mul_(1 + torch.finfo(torch.float32).eps * noise)


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _largest_finite(errors):
    return errors.nan_to_num(0, 0, 0).abs().max().item()


def exact_values_and_slack(function, arguments_in_double, eager, order):
    """{name: (float64 value, allowed error)}, from eager's own error and from jittered runs.

    Eager's error alone is too small a measure: it can be zero by luck where terms cancel.
    """
    exact = observe(function, arguments_in_double(), order).values
    exact = {name: value for name, value in exact.items() if value.is_floating_point()}
    runs, jitter = [eager.values], _Jitter()
    for _ in range(TRIALS):
        arguments = arguments_in_double()
        with jitter:
            runs.append(observe(function, arguments, order).values)
    return {
        name: (value, MARGIN * max(_largest_finite(run[name] - value) for run in runs))
        for name, value in exact.items()
    }
