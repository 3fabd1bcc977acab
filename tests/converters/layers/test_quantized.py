"""Quantized and 16-bit weights: eager's answers, with no wide copy of a weight."""

import warnings

import pytest
import torch
from torch import nn

import torch2xla
from tests.helpers import assert_matches_eager, counted, on_xla
from torch2xla.compiler.executable import device_bytes
from torch2xla.runtime import segment

quantization = pytest.importorskip("torchao.quantization")
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig  # noqa: E402

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(
        torch.int4,
        quantization.PerGroup(32),
        mapping_type=quantization.MappingType.ASYMMETRIC,
    ),
    "int4 packed": lambda: PrototypeInt4WeightOnlyConfig(group_size=64),
    "16 bits": None,
}


def layer(kind, dtype, inputs=2048, outputs=272):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(inputs, outputs)).to(dtype).requires_grad_(False)
    if CONFIGS[kind]:
        quantization.quantize_(model, CONFIGS[kind]())
    return model


def temporaries():
    programs = (p for runner in segment._runners for _, p in runner.programs.items())
    return max(device_bytes(p.executable.compiled)["temporaries"] for p in programs)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, torch.float32) for kind in ("int8", "int4", "int4 packed")),
        *((kind, torch.bfloat16) for kind in ("int4", "16 bits")),
        ("16 bits", torch.float16),
    ],
)
def test_one_row_and_then_padded_batches(kind, dtype):
    model = layer(kind, dtype)
    fast = torch2xla.wrap(model, cache_dir=False)
    close = {"atol": 1e-5, "rtol": 1e-4} if dtype == torch.float32 else {"atol": 0.01, "rtol": 0.02}
    with on_xla() as grown:
        for rows in (1, 7, 5):
            x = torch.randn(rows, 2048, dtype=dtype)
            torch.testing.assert_close(fast(x), model(x), **close)
            if rows == 1:
                assert temporaries() < model[0].weight.numel()
    assert grown.xla_compiles == 2


@pytest.mark.parametrize("has_vnni", [False, True])
def test_each_processors_form_of_an_integer_product(monkeypatch, has_vnni):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: has_vnni)
    test_one_row_and_then_padded_batches("int8 activations", torch.float32)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="_int_mm takes no uint8")
def test_a_shift_to_unsigned_is_dropped_only_where_it_cancels():
    def product(a, b, summed, shift=128, factor=128, dim=0, alpha=1):
        whole = torch._int_mm((a.int() + shift).to(torch.uint8), b)
        return whole.sub(summed.sum(dim, keepdim=True, dtype=torch.int32) * factor, alpha=alpha)

    def products(a, b, c):
        changes = [{}, {"shift": 127}, {"factor": 64}, {"dim": 1}, {"alpha": 2}]
        others = [product(a, b, c), product(a.short() * 2, b, b)]
        return [product(a, b, b, **change) for change in changes] + others

    args = torch.randint(-128, 128, (3, 32, 32), dtype=torch.int8).unbind()
    with on_xla():
        actual = torch2xla.wrap(products, strict=True)(*(x.clone() for x in args))
    torch.testing.assert_close(actual, products(*args), atol=0, rtol=0)


@pytest.mark.parametrize(("kind", "dtype"), [("int8", torch.bfloat16), ("16 bits", torch.float16)])
def test_a_row_with_an_infinity(kind, dtype):
    x = torch.randn(1, 576, dtype=dtype)
    x[0, 300] = torch.inf
    assert_matches_eager(layer(kind, dtype, 576, 64), x)


def test_torchs_own_integer_products():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((9, 512), (96, 512)))

    def products(a, b, x, scales):
        exact = [torch._int_mm(rows, w) for rows in (a, a[:1]) for w in (b.t(), b.t().contiguous())]
        return exact, [torch._weight_int8pack_mm(rows, b, scales) for rows in (x, x[:1])]

    with on_xla():
        args = a, b, torch.randn(3, 512), torch.rand(96) / 100
        exact, scaled = torch2xla.wrap(products, strict=True)(*args)
    torch.testing.assert_close(exact, products(*args)[0], atol=0, rtol=0)
    torch.testing.assert_close(scaled, products(*args)[1], atol=1e-4, rtol=1e-4)


def test_freeze_keeps_an_integer_weight_small():
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("levels", torch.randint(-128, 128, (256, 512), dtype=torch.int8))
            self.register_buffer("scale", torch.rand(256, 1) / 100)

        def forward(self, x):
            return nn.functional.linear(x, self.levels.to(x.dtype) * self.scale)

    model, x = Quantized(), torch.randn(1, 512)
    with on_xla(), torch.no_grad():
        actual = torch2xla.wrap(model, freeze=True, cache_dir=False)(x)
    torch.testing.assert_close(actual, model(x), atol=1e-4, rtol=1e-4)
    [program] = (p for runner in segment._runners for _, p in runner.programs.items())
    assert device_bytes(program.executable.compiled)["inputs"] < 2 * model.levels.nbytes


def test_stats_count_each_call_of_a_torch_ao_layer():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval()
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    fast, x = torch2xla.wrap(model), torch.randn(3, 8)
    with counted() as grown, pytest.warns(torch2xla.FallbackWarning, match="quantized") as caught:
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))
    assert grown.fallback_ops == {"torch.ao.nn.quantized.dynamic.Linear": 6}
    assert sum(w.category is torch2xla.FallbackWarning for w in caught) == 1
