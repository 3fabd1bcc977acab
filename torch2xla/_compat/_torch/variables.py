"""The private names of Dynamo's interpreter: its variables, their sources, and its guards.

Only for torch 2.14 and later, which record each source that they read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from torch import Tensor, fx
from torch._dynamo.code_context import code_context
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import NNModuleSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TupleVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import (
    AttributeMutationExisting,
    ValueMutationExisting,
    ValueMutationNew,
)
from torch._dynamo.variables.builder import VariableBuilder, handle_traced_output
from torch._dynamo.variables.lazy import LazyConstantVariable, LazyVariableTracker
from torch._dynamo.variables.lists import SizeVariable
from torch._dynamo.variables.nn_module import (
    UnspecializedBuiltinNNModuleVariable,
    UnspecializedNNModuleVariable,
    record_nn_module_stack,
)
from torch._guards import ChainedSource, Guard, Source
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

__all__ = [
    "ChainedSource",
    "ConstDictVariable",
    "ConstantVariable",
    "FakeTensor",
    "Guard",
    "GuardBuilder",
    "LazyConstantVariable",
    "LazyVariableTracker",
    "ListVariable",
    "NNModuleSource",
    "SideEffects",
    "SizeVariable",
    "Source",
    "SymNodeVariable",
    "TensorVariable",
    "TupleVariable",
    "UnspecializedBuiltinNNModuleVariable",
    "UnspecializedNNModuleVariable",
    "UserDefinedObjectVariable",
    "ValueMutationNew",
    "VariableBuilder",
    "VariableTracker",
    "install_guard",
    "record_nn_module_stack",
]

# Has Dynamo trace its frame afresh.
StartOver = UnspecializeRestartAnalysis


class _Notice:
    def __init__(self, notify: Callable[[Any], None]) -> None:
        self._notify = notify

    def __bool__(self) -> bool:
        self._notify(InstructionTranslator.current_tx())
        return False


@contextmanager
def before_each_trace(code: CodeType, notify: Callable[[Any], None]) -> Iterator[None]:
    """`notify` gets the interpreter of each attempt at this code, once or more, before it starts.

    Dynamo has no callback there. It does ask whether the code has notes on dynamic shapes.
    """
    notes = code_context.get_context(code)
    notice = notes.setdefault("dynamism", _Notice(notify))
    try:
        yield
    finally:
        if isinstance(notice, _Notice):
            notes.pop("dynamism", None)


def outlives_the_trace(variable: Any) -> bool:
    """Whether it stands for an object that was there before."""
    return isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting))


def has_only_attributes(variable: Any) -> bool:
    """Whether all that can change of this lasting object is in the trace's stored attributes."""
    return isinstance(variable.mutation_type, AttributeMutationExisting)


def tensor_variable(tx: Any, node: fx.Node, example: Tensor) -> Any:
    proxy = fx.Proxy(node, tx.output.current_tracer)
    return handle_traced_output(example, tx, proxy, {}, None, TensorVariable)


def interpreter_state(tx: Any) -> list[Any]:
    """What traced code can change, other than variables, the graph and torch's own switches."""
    output, modes = tx.output, tx.symbolic_torch_function_state
    logs = (
        *(output.random_calls, output.backward_state, output.root_tx.debug_locals),
        *(output.side_effects.tensor_hooks, output.side_effects.save_for_backward),
    )
    return [
        *map(len, logs),
        *(output.should_exit, *map(id, modes.mode_stack)),
        *(modes.torch_function_subclass_enabled, modes.torch_function_mode_enabled),
    ]


def is_at_top_level(tx: Any) -> bool:
    """Outside the body of a control-flow op, and outside forward-mode differentiation."""
    return tx.output.current_tracer is tx.output.root_tracer and forward_ad._current_level < 0


def is_erased(node: fx.Node) -> bool:
    return node._erased
