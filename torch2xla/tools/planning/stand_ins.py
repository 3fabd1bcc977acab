"""CPU tensors that take the place of a model's while it is planned, and that cost no memory."""

from __future__ import annotations

import copy
from collections import UserDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch2xla._compat import _torch
from torch2xla._compat._torch import pytree
from torch2xla.compiler.targets.discovery import CPU
from torch2xla.graph.spec import describe
from torch2xla.interop.snapshot import Snapshot
from torch2xla.runtime import memory
from torch2xla.tools import untouched

aten = torch.ops.aten

_FACTORIES = (aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full)
_FACTORIES_LIKE = (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full)


def _is_hollowed(x: Tensor) -> bool:
    """Python between the graphs may branch on a mask or a count, so those keep their values."""
    return x.is_floating_point() and x.layout == torch.strided and x.nbytes >= memory.HOLLOW_BYTES


def _hollow(x: Tensor) -> Tensor:
    return memory.hollow(replace(describe(x), device=CPU))


class StandIns:
    def __init__(self) -> None:
        # By the id of the original, which is kept so that its id stays its own.
        self._made: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter):
            return tensor
        if id(tensor) not in self._made:
            with _torch.neutral_dispatch():
                is_blank = tensor.is_meta or _is_hollowed(tensor)
                made = _hollow(tensor) if is_blank else tensor.detach().to(CPU, copy=True)
                if isinstance(tensor, nn.Parameter):
                    made = nn.Parameter(made, False)
            _torch.copy_size_marks(tensor, made)
            self._made[id(tensor)] = tensor, made.requires_grad_(tensor.requires_grad)
        return self._made[id(tensor)][1]

    def tracked(self) -> list[Tensor]:
        return [made for _, made in self._made.values() if made.requires_grad]

    def arguments(self, arguments: Any) -> Any:
        def stand_in(value: Any) -> Any:
            if isinstance(value, UserDict):  # a tokenizer's output
                value = copy.copy(value)
                value.data = self.arguments(value.data)
                return value
            return (
                self.of(value) if isinstance(value, Tensor) else untouched.copied_arguments(value)
            )

        return pytree.tree_map(stand_in, arguments)

    def optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        twin = object.__new__(type(optimizer))
        # A scheduler's `step` in the instance would reach the original.
        own = {k: v for k, v in vars(optimizer).items() if k not in ("step", "state")}
        vars(twin).update(pytree.tree_map_only(Tensor, self.of, own))
        state = {self.of(param): self.arguments(s) for param, s in optimizer.state.items()}
        twin.state = defaultdict(dict, state)
        return twin

    @contextmanager
    def installed(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        """In the models themselves, since hooks and closures would reach past a copy."""
        with ExitStack() as stack:
            for snapshot in list(map(Snapshot, modules)):
                stack.enter_context(snapshot.installed(snapshot.modes))
                tensors = (*snapshot.parameters.values(), *snapshot.buffers.values())
                snapshot.substitute({id(tensor): self.of(tensor) for tensor in tensors})
                for module in snapshot.modules.values():
                    own = vars(module)
                    own.update({k: self.of(v) for k, v in own.items() if isinstance(v, Tensor)})
                    if isinstance(module, nn.RNNBase):
                        _torch.relist_rnn_weights(module)
            with _Hollowing():
                yield


class _Hollowing(_torch.TorchDispatchMode):
    """Between the programs, makes no large tensor for real: optimizer state or a cache, say."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not types and (result := _large_result(op, args, kwargs)) is not None:
            return _hollow(result)
        return op(*args, **kwargs)


def _large_result(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """On the meta device, if the op makes one new tensor whose values nothing needs."""
    if not isinstance(op, _torch.OpOverload) or _torch.is_mutable(op) or _torch.is_view(op):
        return None
    tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]
    if not all(x.is_cpu for x in tensors) or kwargs.get("device") not in (None, CPU):
        return None
    if op.overloadpacket in (*_FACTORIES, *_FACTORIES_LIKE) or kwargs.get("device"):
        kwargs = {**kwargs, "device": "meta"}
    elif not any(map(_is_hollowed, tensors)):
        return None
    try:
        result = op(*pytree.tree_map_only(Tensor, lambda x: x.to("meta"), args), **kwargs)
    except RuntimeError:  # it needs the values, or will raise again for the real tensors
        return None
    return result if isinstance(result, Tensor) and _is_hollowed(result) else None
