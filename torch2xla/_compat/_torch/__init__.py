"""Private torch names, and the differences between supported torch versions.

Those that only `wrap` and `explain`, the JAX bridges or `train_step` need are in the submodules.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import ShortenTraceback
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import default_partition
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch2xla import _environment

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OutputCode",
    "SerializableAOTDispatchCompiler",
    "ShortenTraceback",
    "aot_autograd",
    "decomposition_table",
    "default_partition",
    "dynamo_config",
    "no_python_dispatcher",
    "pytree",
    "skip_code",
]

Decompositions = dict[Any, Callable[..., Any]]

IS_BEFORE_2_14 = torch.__version__ < "2.14"
if IS_BEFORE_2_14:
    # The op has no result, so tracing would drop it, and a singular matrix would not raise.
    torch.fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)
    # With no GPU, the first thread to trace would install a device guard that dies with it.
    if torch.cuda.device_count() == 0:
        torch._C._ensureCUDADeviceGuardSet()

no_torch_function = torch._C.DisableTorchFunction
from_dlpack_capsule = torch._C._from_dlpack
to_dlpack_capsule = torch._C._to_dlpack
assert_on_device = torch._assert_async
dispatch_mode_count = torch._C._len_torch_dispatch_stack
no_dispatch_modes = _python_dispatch._disable_current_modes
transforms_active = torch._C._are_functorch_transforms_active
storage_id = torch._C._storage_address  # type: ignore[attr-defined]


class Argument(NamedTuple):
    name: str
    type: str
    default: Any
    keyword_only: bool


@cache
def schema_arguments(op: OpOverload) -> tuple[Argument, ...]:
    return tuple(
        Argument(a.name, str(a.real_type), a.default_value, a.kwarg_only)
        for a in op._schema.arguments
    )


def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.is_view


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def is_composite(op: Any) -> bool:
    """Whether the op is defined in terms of others, which `op.decompose` then calls."""
    return isinstance(op, OpOverload) and op._can_decompose()


def overloads_of(op: Any) -> list[Any]:
    """The overloads meant by an overload, a packet or a `torch.library.custom_op`."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, (OpOverload, HigherOrderOperator)) else []


def evaluate_expression(expr: Any, values: Mapping[Any, Any], rules: type) -> Any:
    return sympy_interp(rules, values, expr)  # type: ignore[arg-type]


class NumberRules(PythonReferenceAnalysis):
    """Arithmetic on Python numbers. For each of these, torch's own rule gives a sympy object."""

    int_truediv = staticmethod(operator.truediv)
    abs = staticmethod(abs)
    trunc = staticmethod(lambda x: float(math.trunc(x)))
    trunc_to_int = staticmethod(lambda x, dtype: math.trunc(x))
    reciprocal = staticmethod(lambda x: 1 / x)
    where = staticmethod(lambda test, a, b: a if test else b)


for _name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"):
    setattr(NumberRules, _name, staticmethod(getattr(math, _name)))


def observing_mode_active() -> bool:
    """Whether a dispatch mode must see each op. AOTAutograd's own first-call mode need not."""
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        mode.is_infra_mode() or not mode.ignore_compile_internals()
        for mode in _python_dispatch._get_current_dispatch_mode_stack()
    )


@contextmanager
def neutral_dispatch() -> Iterator[None]:
    """Sets aside the caller's modes, autocast and inference mode, which would alter a trace."""
    with (
        _python_dispatch._disable_current_modes(),
        no_torch_function(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


@contextmanager
def aot_cache(folder: Path, tag: str) -> Iterator[None]:
    """Has AOTAutograd keep whole results in `folder`, the backward graph included."""
    with (
        _environment.variable("TORCHINDUCTOR_CACHE_DIR", str(folder)),
        aot_config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield


def adds_nothing_at_run_time(input_count: int, graph: torch.fx.Graph) -> bool:
    """Inside AOTAutograd's inference compiler: whether its wrappers would only call the graph."""
    meta: Any = torch._guards.TracingContext.get().fw_metadata
    return len(graph.find_nodes(op="placeholder")) == input_count and not (
        meta.num_outputs_aliased
        or meta.num_mutated_inp_runtime_indices
        or meta.num_intermediate_bases
        or meta.tokens
        or meta.grad_enabled_mutation is not None
    )


def source_name(placeholder: torch.fx.Node) -> str:
    """The Python expression by which Dynamo reaches one of its graph's inputs."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """A storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For two views of one storage, by the test that AOTAutograd itself uses."""
    return bool(torch._C._dynamo.guards.compute_overlapping_tensors([a, b], symbolic=False))


def has_views(tensor: torch.Tensor) -> bool:
    """Whether another tensor, or a NumPy view, shares the storage."""
    storage = tensor.untyped_storage()
    # One use is the tensor's, and one is the Python storage object's.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def has_native_holders(tensor: torch.Tensor) -> bool:
    """Whether something outside Python holds the tensor: autograd, or a DLPack consumer."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


# At a bound, clamp's input got the whole gradient. Now it gets none, or half against a tensor.
CLAMP_WINS_TIES = IS_BEFORE_2_14
CAN_SWAP_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # from torch 2.12


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    a._swap_data_ptr_(b)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    """The count of writes that autograd has seen. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def evaluate_source(source: str) -> Any:
    """Inside a Dynamo backend: the object that a guard expression such as `L['self']` names."""
    frame = InstructionTranslator.current_tx()
    return eval(source, {"L": frame.f_locals, "G": frame.f_globals})


def ends_in_graph_break(module: torch.fx.GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)


def has_forward_pre_hook(module: torch.nn.Module, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in module._forward_pre_hooks.values())


def has_step_pre_hook(optimizer: torch.optim.Optimizer, kind: type) -> bool:
    return any(isinstance(hook, kind) for hook in optimizer._optimizer_step_pre_hooks.values())


def schema(op: Any) -> tuple[str, str]:
    """An op's qualified name and its signature, as torch.library.define takes them."""
    name, _, rest = str(op._schema).partition("(")
    return name, f"({rest}"
