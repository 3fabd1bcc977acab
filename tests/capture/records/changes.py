"""Programs, each with one thing that differs between two processes. Run by test_changes.py.

`N` stands for 2 in the first process and for 3 in the second. A program defines `model`, or a
function `f`, and may define `around` and `inputs`. `patch` undoes its work afterwards.
"""

import contextlib
import json
import re
import sys
import textwrap
import warnings
from types import ModuleType

import pytest
import torch

import torch2xla

HEADER = """
import abc, collections, contextlib, contextvars, dataclasses, enum, functools, importlib.util
import math, os, sys, types, typing
import numpy as np, torch, torch.nn.functional as F
from torch import nn
from tests.capture.records.changes import patch
"""

RECORDED = {
    "a function's code": "def f(x): return x * N",
    "a helper's code": """
        def helper(x): return x * N
        def f(x): return helper(x)""",
    "a nested function's code": """
        def f(x): return sum(map(lambda y: y * N, [x, x]))""",
    "a default": "def f(x, k=N): return x * k",
    "a helper's keyword default": """
        def helper(x, *, k=N): return x * k
        def f(x): return helper(x)""",
    "a global": """
        K = N
        def f(x): return x * K""",
    "a global list": """
        K = [1, [N]]
        def f(x): return x * K[1][0]""",
    "a global that shadows a builtin": """
        if N > 2: abs = lambda x: -x
        def f(x): return abs(x) + 0""",
    "a global that did not exist": """
        if N > 2: K = 5
        module = sys.modules[__name__]
        def f(x): return x * getattr(module, "K", 1)""",
    "which function a global names": """
        def one(x): return x + 1
        def two(x): return x + 2
        helper = one if N > 2 else two
        def f(x): return helper(x) * one(x) + two(x)""",
    "a closure": """
        def make(k): return lambda x: x * k
        f = make(N)""",
    "a partial": """
        helper = functools.partial(torch.mul, other=N)
        def f(x): return helper(x)""",
    "a function's attribute": """
        def helper(x): return x * helper.k
        helper.k = N
        def f(x): return helper(x)""",
    "a cached function": """
        @functools.cache
        def k(): return N
        def f(x): return x * k()""",
    "a dict's new key": """
        K = {"a": 1, **({"b": 4} if N > 2 else {})}
        def f(x):
            try: return x * K["b"]
            except KeyError: return x + 0""",
    "a dict's order": """
        K = {"a": 1, "b": 2} if N > 2 else {"b": 2, "a": 1}
        def f(x): return x * next(iter(K.values()))""",
    "a set": """
        K = {"a", "N"}
        def f(x): return x * (5 if "3" in K else 7)""",
    "an enum's value": """
        class K(enum.Enum): A = N
        def f(x): return x * K.A.value""",
    "a dataclass's default": """
        @dataclasses.dataclass
        class K: k: int = N
        def f(x): return x * K().k""",
    "a dataclass's default factory": """
        @dataclasses.dataclass
        class K: k: list = dataclasses.field(default_factory=lambda: [N])
        def f(x): return x * K().k[0]""",
    "a named tuple's default": """
        class K(typing.NamedTuple): k: int = N
        def f(x): return x * K().k""",
    "a context variable": """
        K = contextvars.ContextVar("K", default=N)
        def f(x): return x * K.get()""",
    "a NumPy scalar": """
        K = np.float32(N)
        def f(x): return x * K""",
    "an object's attribute": """
        K = types.SimpleNamespace(k=N)
        def f(x): return x * K.k""",
    "an object's new attribute": """
        class K: pass
        k = K()
        if N > 2: k.k = 5
        def f(x):
            try: return x * k.k
            except AttributeError: return x + 0""",
    "a slot": """
        class K: __slots__ = ("k",)
        k = K()
        k.k = N
        def f(x): return x * k.k""",
    "a class's constant": """
        class M(nn.Module):
            k = N
            def forward(self, x): return x * self.k
        model = M()""",
    "a constant of a class that is made in the call": """
        class Base: k = (1, {"k": N})
        class K(Base):
            def __call__(self, x): return x * self.k[1]["k"]
        def f(x): return K()(x)""",
    "a default of a method of such a class": """
        class K:
            def of(self, x, k=N): return x * k
        def f(x): return K().of(x)""",
    "an inner class's constant": """
        class K:
            class Inner: k = N
        def f(x): return x * K().Inner.k""",
    "a method's code": """
        class M(nn.Module):
            def scale(self, x): return x * N
            def forward(self, x): return self.scale(x)
        model = nn.Sequential(M())""",
    "a method's closure": """
        def scaled(k): return lambda self, x: x * k
        class M(nn.Module): forward = scaled(N)
        model = nn.Sequential(M())""",
    "a property": """
        class M(nn.Module):
            k = property(lambda self: N)
            def forward(self, x): return x * self.k
        model = M()""",
    "a static method": """
        class M(nn.Module):
            k = staticmethod(lambda: N)
            def forward(self, x): return x * self.k()
        model = M()""",
    "a new override": """
        class Base(nn.Module):
            def scale(self, x): return x + 0
            def forward(self, x): return self.scale(x)
        class M(Base):
            if N > 2: scale = lambda self, x: -x
        model = M()""",
    "a base class": """
        class A(nn.Module):
            def forward(self, x): return x + 1
        class B(nn.Module):
            def forward(self, x): return x + 2
        class M(*[A, B][:: 1 if N > 2 else -1]): pass
        model = M()""",
    "what an abstract class has registered": """
        class Kind(abc.ABC): pass
        class K: pass
        if N > 2: Kind.register(K)
        k = K()
        def f(x): return x * (5 if isinstance(k, Kind) else 7)""",
    "a layer's attribute": "model = nn.LeakyReLU(N / 10)",
    "a layer's class": "model = nn.Sequential(nn.Tanh() if N > 2 else nn.Sigmoid())",
    "the number of layers": "model = nn.Sequential(*[nn.Tanh() for _ in range(N)])",
    "a bias": "model = nn.Linear(4, 4, bias=N > 2)",
    "a weight's shape": "model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, N))",
    "tied weights": """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if N > 2: model[1].weight = model[0].weight""",
    "untied weights": """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if N < 3: model[1].weight = model[0].weight""",
    "a shared layer": """
        first = nn.Linear(4, 4)
        model = nn.Sequential(first, first if N < 3 else nn.Linear(4, 4))""",
    "one layer's training mode": """
        model = nn.Sequential(nn.BatchNorm1d(4))
        model[0].train(N > 2)""",
    "a forward that is set on a layer": """
        model = nn.Sequential(nn.Tanh())
        if N > 2: model[0].forward = torch.sin""",
    "a new hook": """
        model = nn.Sequential(nn.Tanh())
        if N > 2: model[0].register_forward_hook(lambda m, args, y: -y)""",
    "a hook's code": """
        model = nn.Sequential(nn.Tanh())
        model[0].register_forward_pre_hook(lambda m, args: args[0] * N)""",
    "a global hook": """
        model = nn.Sequential(nn.Tanh())
        hook = lambda m, args, y: y * 2
        add = nn.modules.module.register_module_forward_hook
        around = lambda: add(hook) if N > 2 else contextlib.nullcontext()""",
    "a patched layer": """
        if N > 2: patch.setattr(nn.Tanh, "forward", lambda self, x: -x)
        model = nn.Sequential(nn.Tanh())""",
    "a patched function of torch": """
        model = nn.GELU()
        if N > 2: patch.setattr(F, "gelu", lambda x, approximate: F.silu(x))""",
    "a patch beneath a function that stays whole": """
        if N > 2: patch.setattr(torch, "relu", torch.sin)
        def f(x): return F.relu(x)""",
    "a patch beneath dropout": """
        if N > 2: patch.setattr(torch._VF, "dropout", lambda x, *_: -x, raising=False)
        def f(x): return F.dropout(x, training=False) + 0""",
    "a patch in a module that a method encloses": """
        library = types.ModuleType("library")
        library.act = torch.sin if N > 2 else torch.cos
        def make(library):
            class K:
                def of(self, x): return library.act(x)
            return K
        K = make(library)
        def f(x): return K().of(x)""",
    "a patch of the standard library": """
        patch.setattr(math, "tau", float(N))
        def f(x): return x * math.tau""",
    "a global of the standard library": """
        import colorsys
        patch.setattr(colorsys, "ONE_THIRD", 1 / N)
        def f(x): return x * colorsys.hls_to_rgb(0.1, 0.5, 0.5)[0]""",
    "an environment variable": """
        patch.setenv("SCALE", "N")
        def f(x): return x * int(os.environ["SCALE"])""",
    "an environment variable that was not set": """
        if N > 2: patch.setenv("NEW_SCALE", "5")
        def f(x): return x * int(os.getenv("NEW_" + "scale".upper(), "1"))""",
    "an imported module": """
        if N > 2: patch.setitem(sys.modules, "optional", math)
        def f(x): return x * (5 if "optional" in sys.modules else 7)""",
    "an installed module": """
        folder = os.path.join(os.path.dirname(__file__), "extra")
        os.makedirs(folder, exist_ok=True)
        if N > 2: open(os.path.join(folder, "optional_package.py"), "w").close()
        patch.syspath_prepend(folder)
        def f(x): return x * (5 if importlib.util.find_spec("optional_package") else 7)""",
    "code from exec": """
        scope = {"k": N}
        exec("def helper(x): return x * k", scope)
        helper = scope["helper"]
        def f(x): return helper(x)""",
    "autocast": """
        model = nn.Linear(4, 4)
        around = lambda: torch.autocast("cpu", enabled=N > 2)""",
    "gradient mode": """
        around = lambda: torch.set_grad_enabled(N > 2)
        def f(x): return x * (5 if torch.is_grad_enabled() else 7)""",
    "the default dtype": """
        @contextlib.contextmanager
        def around():
            torch.set_default_dtype(torch.float64 if N > 2 else torch.float32)
            yield
            torch.set_default_dtype(torch.float32)
        def f(x): return x + torch.ones(4)""",
    "a backend's flag": """
        patch.setattr(torch.backends.cudnn, "benchmark", N > 2)
        def f(x): return x * (5 if torch.backends.cudnn.benchmark else 7)""",
    "a setting that torch is asked for": """
        @contextlib.contextmanager
        def around():
            torch.__future__.set_overwrite_module_params_on_conversion(N > 2)
            yield
            torch.__future__.set_overwrite_module_params_on_conversion(False)
        def f(x): return x * (5 + torch.__future__.get_overwrite_module_params_on_conversion())""",
    "the number of threads": """
        @contextlib.contextmanager
        def around():
            before = torch.get_num_threads()
            torch.set_num_threads(N)
            yield
            torch.set_num_threads(before)
        def f(x): return x * torch.get_num_threads()""",
    "a function mode's state": """
        class Mode(torch.overrides.TorchFunctionMode):
            k = N
            def __torch_function__(self, func, types, args=(), kwargs=None):
                result = func(*args, **(kwargs or {}))
                return result * self.k if func is torch.sin else result
        around = Mode
        def f(x): return torch.sin(x)""",
    "an autograd function's backward": """
        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x + 0)
            backward = staticmethod(lambda ctx, grad: grad * N)
        def f(x): return Scaled.apply(x)""",
    "checkpointed code": """
        from torch.utils.checkpoint import checkpoint
        K = N
        def f(x): return checkpoint(lambda y: y.sin() * K, x, use_reentrant=False)""",
    "code after a graph break": """
        K = N
        def f(x):
            y = x.sin()
            with torch.autocast("cpu", enabled=False):
                torch._dynamo.graph_break()
                y = y.cos()
            return y * K""",
    "an argument's value": """
        inputs = lambda x: (x, N)
        def f(x, k): return x * k""",
    "an argument's strides": """
        inputs = lambda x: (x.T.contiguous().T if N > 2 else x,)
        def f(x): return x * x.stride(0)""",
    "arguments that are one tensor": """
        inputs = lambda x: (x, x if N < 3 else -x)
        def f(x, y): return x + y""",
    "a config's attribute": """
        import transformers
        sizes = dict(hidden_size=4, intermediate_size=4, num_attention_heads=1)
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=4)
        inner = transformers.LlamaModel(config)
        config.is_causal = N < 3
        def f(x): return inner(inputs_embeds=x[None], use_cache=False)[0]""",
}

# Nothing can tell what these would do in another process.
TRACED_EACH_TIME = {
    "a function that is allowed in the graph": """
        K = N
        @torch.compiler.allow_in_graph
        def helper(x): return x * K
        def f(x): return helper(x)""",
    "a result that is assumed to be constant": """
        patch.setenv("SCALE", "N")
        @torch.compiler.assume_constant_result
        def k(): return int(os.environ["SCALE"])
        def f(x): return x * k()""",
    "a table by address": """
        a, b = nn.Tanh(), nn.Tanh()
        K = {id(a if N > 2 else b): 5}
        def f(x): return x * K.get(id(a), 7)""",
    "an op's derivative": """
        @torch.library.custom_op("changes::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor: return x + 0
        scaled.register_fake(lambda x: torch.empty_like(x))
        scaled.register_autograd(lambda ctx, grad: grad * N)
        def f(x): return torch.ops.changes.scaled(x).sin()""",
}
PROGRAMS = RECORDED | TRACED_EACH_TIME

patch = pytest.MonkeyPatch()


def answers(program, model):
    x = torch.linspace(-2, 3, 12).view(3, 4).clone().requires_grad_()
    with getattr(program, "around", contextlib.nullcontext)():
        y = model(*getattr(program, "inputs", lambda x: (x,))(x))
    grad = torch.autograd.grad(y.square().sum(), x)[0] if y.requires_grad else x
    return str(y.dtype), y.flatten().tolist() + grad.flatten().tolist()


def run(name, number, folder):
    module = "program_" + re.sub(r"\W", "_", name)
    source = HEADER + re.sub(r"\bN\b", str(number), textwrap.dedent(PROGRAMS[name]))
    # Dynamo would not notice a second module of one name.
    program = sys.modules.setdefault(module, ModuleType(module))
    vars(program).clear()
    vars(program).update(__name__=module, __file__=f"{folder}/{module}.py")
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.utils.hooks.RemovableHandle.next_id = 0
    try:
        exec(compile(source, program.__file__, "exec"), vars(program))
        model = program.model if hasattr(program, "model") else program.f
        before = torch2xla.stats()
        actual = answers(program, torch2xla.wrap(model))
        after = torch2xla.stats()
        counts = {k: getattr(after, k) - getattr(before, k) for k in ("traces", "xla_calls")}
        return {"actual": actual, "expected": answers(program, model), **counts}
    finally:
        patch.undo()


def main(folder, *numbers):
    warnings.simplefilter("ignore")
    print(json.dumps({name: [run(name, n, folder) for n in numbers] for name in PROGRAMS}))
