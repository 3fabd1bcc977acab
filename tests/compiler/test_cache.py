"""The disk cache: what it skips, what its key covers, and that it never breaks a call."""

import errno
import functools
import json
import os
import runpy
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch2xla
from tests.helpers import compile_strict, on_xla
from torch2xla.capture import aot
from torch2xla.compiler.cache import folder as cache
from torch2xla.compiler.cache import key
from torch2xla.compiler.cache.programs import ProgramCache
from torch2xla.converters import TABLE
from torch2xla.options import Options


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def sine(x):
    return x.sin() * 2


def run(folder, fn=sine, *args, **options):
    """Calls fn as a new process would. Gives the counts of compiles and hits."""
    torch.compiler.reset()
    args = args or (torch.arange(4.0),)
    with on_xla() as grown:
        assert_close(compile_strict(fn, cache_dir=folder, **options)(*args), fn(*args))
    return grown.xla_compiles, grown.cache_hits


MISS, HIT = (1, 0), (0, 1)
BFLOAT16 = [{"device_type": "cpu", "dtype": torch.bfloat16}]


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


SCRIPT = """
import json, sys, torch
from torch._dynamo.utils import counters
assert "torch2xla" not in sys.modules

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
def loss(x):
    return torch.linalg.cholesky(model(x).square().diag() + torch.eye(4)).sum()
def outcome(fn):
    value = fn(x)
    return value, torch.autograd.grad(value, model[0].weight)
x = torch.randn(4)
compiled = torch.compile(loss, backend="xla_jax", options={"cache_dir": sys.argv[1]})
torch.testing.assert_close(outcome(compiled), outcome(loss))
small = torch.compile(model, backend="xla_jax", options={"cache_dir": sys.argv[1]})
torch.testing.assert_close(small(x), model(x))

import torch2xla
from torch2xla.compiler.cache import key
print(json.dumps({**vars(torch2xla.stats()), **counters["aot_autograd"]}))
"""


@pytest.mark.slow
def test_two_processes_share_a_folder_and_a_third_skips_aot_autograd_and_xla(folder):
    def start():
        return subprocess.Popen([sys.executable, "-c", SCRIPT, folder], stdout=subprocess.PIPE)

    def counts(process):
        output, _ = process.communicate()
        assert process.returncode == 0
        return json.loads(output)

    cold = [counts(process) for process in [start(), start()]]
    assert sum(c["xla_compiles"] for c in cold) >= 3
    warm = counts(start())
    assert (warm["xla_compiles"], warm["cache_hits"], warm["xla_calls"]) == (0, 3, 3)
    # Cholesky's check is a side effect, and a graph with one is traced each time.
    assert warm["total"] == 1


def test_a_hit_traces_nothing_and_keeps_gradients_checks_and_randomness(folder, monkeypatch):
    def fn(table, ids):
        return nn.functional.dropout(table[ids])

    table, outcomes = torch.ones(3, 64, requires_grad=True), []
    for is_warm in (False, True):
        torch.compiler.reset()
        torch.manual_seed(0)
        compiled = compile_strict(fn, cache_dir=folder)
        with on_xla() as grown:
            first, second = compiled(table, torch.tensor([1])), compiled(table, torch.tensor([1]))
            outcomes.append((first, second, torch.autograd.grad(first.sum(), table)))
            with pytest.raises(IndexError, match=r"dropout\(table\[ids\]\)"):
                compiled(table, torch.tensor([3]))
        assert grown.cache_hits == 2 * is_warm and not torch.equal(first, second)
        monkeypatch.setattr(aot, "capture", None)
    assert_close(*outcomes)


def test_the_default_folder_is_private_and_false_writes_nothing():
    assert run(False) == MISS and not cache.default_folder().exists()
    assert [run(None), run(None), run(False)] == [MISS, HIT, MISS]
    assert stat.S_IMODE(cache.default_folder().stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda n: lambda x: x * n, [2, 3, 2.0]),
        (lambda n: lambda x: (x * n).signbit(), [0.0, -0.0]),
        (lambda n: lambda x: x[:2] * torch.tensor([1.0, n]), [1.0, 1.0 + 2**-23]),
        (lambda op: lambda x: op(x), [torch.sin, torch.cos]),
        (lambda n: lambda x: torch.cond(x.sum() > 0, lambda: x + n, lambda: x - 1), [1, 2]),
    ],
)
def test_the_key_covers_the_graph(folder, make, values):
    assert [run(folder, make(value)) for value in values] == [MISS] * len(values)
    assert run(folder, make(values[0])) == HIT


def test_the_key_covers_the_inputs(folder):
    x = torch.randn(3, 3)
    inputs = [x, x.t(), x.double(), x[:2]]
    assert [run(folder, sine, x) for x in inputs * 2] == [MISS] * 4 + [HIT] * 4
    sizes = [run(folder, sine, torch.ones(n), dynamic=True) for n in (5, 60, 6)]
    assert sizes == [MISS, MISS, HIT]


def test_the_key_covers_autocast(folder):
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype=dtype):
            assert run(folder, lambda x: x @ x, torch.eye(2)) == MISS


def test_a_hit_keeps_the_guards_that_tracing_made(folder):
    def fn(x):
        return x[:6].sin()

    for _ in range(2):
        torch.compiler.reset()
        compiled = compile_strict(fn, dynamic=True, cache_dir=folder)
        with on_xla():
            for x in (torch.randn(9), torch.randn(4)):
                assert_close(compiled(x), fn(x))


def test_the_key_covers_options_versions_and_flags(folder, monkeypatch):
    assert run(folder) == MISS
    assert run(folder, xla_options={"xla_cpu_enable_fast_math": False}) == MISS
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"] + " --xla_cpu_ftz=false")
    assert run(folder) == MISS
    monkeypatch.setattr(key.jaxlib, "__version__", "0.0")
    for name in ("_installation", "library_key"):
        monkeypatch.setattr(key, name, getattr(key, name).__wrapped__)
    assert [run(folder), run(folder)] == [MISS, HIT]


def test_the_key_covers_the_settings_of_jax_and_libtpu(folder, monkeypatch):
    assert run(folder) == MISS
    with jax.enable_x64(True), jax.log_compiles(False), jax.default_matmul_precision("bfloat16"):
        assert run(folder) == HIT
    with jax._src.config.optimization_level("O1"):
        assert run(folder) == MISS
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_spmd_rng_bit_generator_unsafe=true")
    assert run(folder) == MISS


def test_the_key_covers_cudnn(monkeypatch):
    card, settings = mock.Mock(platform="gpu"), []
    for version in (90100, 90200):
        library = SimpleNamespace(cudnn_get_version=lambda version=version: version)
        monkeypatch.setattr(jax._src.lib, "cuda_versions", library)
        settings.append(ProgramCache(Options(), [card])._setting)
    assert settings[0] != settings[1]


def test_the_key_covers_the_backwards_autocast(folder):
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    x, gradients = torch.randn(4, 4, requires_grad=True), []
    for cache_dir, mode in [(folder, "off"), (folder, BFLOAT16), (False, BFLOAT16)]:
        torch.compiler.reset()
        with torch._functorch.config.patch(backward_pass_autocast=mode), on_xla():
            gradients += torch.autograd.grad(compile_strict(fn, cache_dir=cache_dir)(x).sum(), x)
    assert torch.equal(*gradients[1:]) and not torch.equal(*gradients[:2])


def scaled(function, factor):
    return functools.wraps(function)(lambda x, *args, **kw: function(x * factor, *args, **kw))


@pytest.mark.parametrize(
    ("owner", "name", "replace"),
    [
        (F, "scaled_dot_product_attention", scaled),
        (F, "_in_projection_packed", scaled),
        (torch.Tensor, "contiguous", scaled),
        (F, "linear", lambda f, factor: functools.partial(scaled(f, factor))),
    ],
)
def test_the_key_covers_what_torchs_functions_call(folder, monkeypatch, owner, name, replace):
    attention, stock = nn.MultiheadAttention(4, 2), getattr(owner, name)

    def fn(x):
        return attention(x, x, x, need_weights=False)[0]

    with torch.no_grad():
        x = torch.randn(3, 4)
        run(folder, fn, x)
        for factor in (2, 3):
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, replace(stock, factor))
                run(folder, fn, x)
        monkeypatch.setattr(aot, "capture", None)
        assert run(folder, fn, x) == HIT


def test_the_key_covers_one_of_torchs_functions_in_the_place_of_another(folder, monkeypatch):
    assert run(folder, lambda x: F.relu(x)) == MISS
    monkeypatch.setattr(torch, "relu", torch.tanh)
    assert run(folder, lambda x: F.relu(x)) == MISS


def test_the_key_covers_converters(folder, monkeypatch):
    run(folder)
    monkeypatch.setattr(TABLE, "custom", {})
    for n in (1, 2):
        torch2xla.register_converter(torch.ops.aten.sin.default)(lambda ctx, x, n=n: x + n)
        torch.compiler.reset()
        with on_xla():
            assert compile_strict(sine, cache_dir=folder)(torch.arange(4.0))[0] == 2 * n
    TABLE.custom.clear()
    assert run(folder) == HIT


def test_the_key_covers_a_users_backward(folder):
    for factor in (2, 3):

        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x + 1

            @staticmethod
            def backward(ctx, grad, factor=factor):
                return grad * factor

        torch.compiler.reset()
        x = torch.ones(2, requires_grad=True)
        with on_xla():
            compile_strict(lambda x, f: f.apply(x), cache_dir=folder)(x, Scaled).sum().backward()
        assert x.grad.eq(factor).all()


def behind_a_function(factor):
    @torch.compiler.allow_in_graph
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * factor)
        backward = staticmethod(lambda ctx, grad: grad * factor)

    return Scale.apply


HIDING_PLACES = {
    "Function": behind_a_function,
    "allow_in_graph": lambda factor: torch.compiler.allow_in_graph(lambda x: x * factor),
    "decorated": lambda factor: torch.compiler.allow_in_graph(
        torch.enable_grad()(lambda x: x * factor)
    ),
    "nonstrict_trace": lambda factor: torch._dynamo.nonstrict_trace(lambda x: x * factor),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_code_that_dynamo_does_not_look_into_is_never_taken_from_the_cache(folder, place):
    for factor in (2, 3):
        torch.compiler.reset()
        scale, model = HIDING_PLACES[place](factor), nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        x = torch.ones(1, requires_grad=True)

        def loss_fn(model, x, scale=scale):
            return scale(model(x)).sum()

        compiled = compile_strict(lambda x, scale=scale: scale(x), cache_dir=folder)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with on_xla():
            result = compiled(torch.ones(1))
            compiled(x).backward()
            torch2xla.train_step(model, optimizer, loss_fn, cache_dir=folder)(torch.ones(1))
        assert [result.item(), x.grad.item(), -model.weight.item()] == [factor] * 3


def test_code_that_has_moved_still_hits_and_errors_name_its_new_line(folder, tmp_path, monkeypatch):
    before = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    for name, margin, counts in (("first.py", 0, MISS), ("second.py", 5, HIT)):
        (tmp_path / name).write_text("\n" * margin + "def pick(x, i):\n    return x[i] * 2\n")
        pick, x = runpy.run_path(tmp_path / name)["pick"], torch.ones(3)
        assert run(folder, pick, x, torch.tensor([1])) == counts
        with pytest.raises(IndexError, match=f"{name}:{margin + 2}"):
            compile_strict(pick, cache_dir=folder)(x, torch.tensor([3]))
        monkeypatch.setattr(aot, "capture", None)
    assert os.environ.get("TORCHINDUCTOR_CACHE_DIR") == before


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda d: d[: len(d) // 2], lambda d: b"", flip_a_bit])
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    run(folder)
    for path in entries(folder):
        path.write_bytes(damage(path.read_bytes()))
    assert [run(folder), run(folder)] == [MISS, HIT]


def test_a_stored_graph_that_still_unpickles_after_damage_is_not_used(folder):
    run(folder)
    damaged = [path for path in entries(folder) if b"aten.sin.default" in path.read_bytes()]
    for path in damaged:
        path.write_bytes(path.read_bytes().replace(b"aten.sin.default", b"aten.cos.default"))
    assert damaged and sum(run(folder)) == 1


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_folder_is_still_read(folder, monkeypatch, code):
    """Permissions do not bind root, so the errors are made where files are opened."""
    run(folder)

    def refusing(real):
        def guarded(path, mode="r", *args, **kwargs):
            writes = mode & (os.O_WRONLY | os.O_RDWR) if isinstance(mode, int) else "r" not in mode
            if writes and str(path).startswith(str(folder)):
                raise OSError(code, os.strerror(code))
            return real(path, mode, *args, **kwargs)

        return guarded

    before = entries(folder)
    monkeypatch.setattr(os, "open", refusing(os.open))
    monkeypatch.setattr(Path, "open", refusing(Path.open))
    assert [run(folder), run(folder, torch.cos), run(folder, torch.cos)] == [HIT, MISS, MISS]
    assert entries(folder) == before


def test_a_full_temporary_folder(folder, monkeypatch):
    monkeypatch.setattr(cache.tempfile, "tempdir", str(folder / "absent"))
    assert [run(folder), run(folder)] == [MISS, HIT]


def test_a_folder_that_cannot_be_made(folder, caplog):
    folder.touch()
    assert run(folder / "inside") == MISS
    assert "is not used" in caplog.text


@pytest.mark.parametrize("part", ["", "xla-programs"])
def test_a_folder_that_others_can_write_is_not_loaded(folder, part, monkeypatch):
    run(folder)
    (folder / part).chmod(0o777)
    monkeypatch.setattr(cache.serialize, "loads", lambda *_: pytest.fail("it was loaded"))
    with pytest.warns(UserWarning, match="others can write"):
        assert run(folder) == MISS


def test_a_copy_of_the_folder_works_with_other_cores(folder, tmp_path, monkeypatch):
    assert run(folder) == MISS
    copy, own = shutil.copytree(folder, tmp_path / "image"), torch.cpu.get_capabilities()
    for name in ("_installation", "library_key"):
        monkeypatch.setattr(key, name, getattr(key, name).__wrapped__)
    for change, outcome in [({"num_logical_cores": 999}, HIT), ({"cpu_name": "another"}, MISS)]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda c=change: {**own, **c})
        assert run(copy) == outcome


def test_only_the_user_and_root_are_trusted(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    owned = (SimpleNamespace(st_uid=owner, st_mode=0o755) for owner in (0, 1000, 1001))
    assert list(map(cache._is_private, owned)) == [True, True, False]


def test_an_entry_that_others_can_write_is_not_loaded(folder):
    run(folder)
    for path in entries(folder / "xla-programs"):
        path.chmod(0o666)
    assert run(folder) == MISS


def test_the_size_is_bounded_and_the_users_own_files_are_left(folder, monkeypatch):
    def size():
        return sum(path.stat().st_size for path in entries(folder))

    run(folder)
    bound = int(size() * 2.5)
    monkeypatch.setattr(cache, "MAX_BYTES", bound)
    (folder / "notes.txt").touch()
    os.utime(folder / "notes.txt", (0, 0))
    for fn in (torch.cos, torch.exp, torch.tanh):
        run(folder, fn)
        assert size() <= bound
    assert [run(folder, torch.tanh), run(folder)] == [HIT, MISS]
    assert (folder / "notes.txt").exists()


def doubled_in_place(x, y):
    return x.mul_(2).sum() + y


@pytest.mark.parametrize("fn", [doubled_in_place, lambda x, y: (x[1:], x + y)])
def test_an_inference_hit_keeps_writes_and_views(folder, monkeypatch, fn):
    for is_warm in (False, True):
        torch.compiler.reset()
        if is_warm and fn is doubled_in_place:  # a returned view needs AOTAutograd's wrappers
            monkeypatch.setattr(aot, "capture", None)
        ours, theirs = torch.arange(4.0), torch.arange(4.0)
        with on_xla():
            results = compile_strict(fn, cache_dir=folder)(ours, torch.ones(4))
        expected = fn(theirs, torch.ones(4))
        assert_close((results, ours), (expected, theirs))
        assert ours._version == theirs._version
        assert (results[0]._base is ours) == (expected[0]._base is theirs)


def test_a_program_with_large_temporaries_is_cached(folder):
    def fn(x, w):
        steps = [(x @ w).sin()]
        for _ in range(3):
            steps.append((steps[-1] @ w).sin())
        return sum((step @ w).mean() * steps[-1][0, 0] for step in steps)

    x, w = torch.randn(2**18, 16), torch.randn(16, 16)
    for hits in (0, 1):
        torch.compiler.reset()
        with on_xla() as grown:
            compile_strict(fn, cache_dir=folder)(x, w)
        assert grown.cache_hits == hits
