"""The form of the values that enter and leave a block, as Dynamo holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from torch2xla._compat._torch import variables as vt
from torch2xla.frontend.repeats.twins import are_equal
from torch2xla.graph.spec import describe
from torch2xla.tracing.blocks import example

_SEQUENCES = (vt.TupleVariable, vt.ListVariable, vt.SizeVariable)
_MUTABLE = (vt.ListVariable, vt.ConstDictVariable)


@dataclass(frozen=True, eq=False)
class Form:
    """A variable as it was at one time. A container that traced code made has `items`."""

    variable: Any
    items: tuple[Form, ...] | None = None
    # Of a tensor or a symbolic number.
    node: fx.Node | None = None
    facts: Any = None

    @classmethod
    def of(cls, variable: Any) -> Form:
        """Reads nothing that Dynamo has not, since each read costs a guard."""
        variable = variable.unwrap()
        if type(variable) in _SEQUENCES and variable.source is None:
            return cls(variable, tuple(map(cls.of, variable.items)))
        if type(variable) is vt.ConstDictVariable and variable.source is None:
            entries = (x for key, value in variable.items.items() for x in (key.vt, value))
            return cls(variable, tuple(map(cls.of, entries)))
        if type(variable) in (vt.TensorVariable, vt.SymNodeVariable):
            return cls(variable, None, variable.proxy.node, facts_of(variable.proxy.node))
        return cls(variable)

    @classmethod
    def of_all(cls, variables: Any) -> Form:
        return cls(None, tuple(map(cls.of, variables)))

    def walk(self) -> Iterator[Form]:
        yield self
        for item in self.items or ():
            yield from item.walk()

    @property
    def is_constant(self) -> bool:
        return type(self.variable) is vt.ConstantVariable

    @property
    def is_mutable(self) -> bool:
        return self.items is not None and type(self.variable) in _MUTABLE

    @property
    def is_index(self) -> bool:
        """Whether it is an integer attribute of a module, which has so far only been passed on."""
        kind: type = type(self.variable)
        return (
            kind is vt.LazyConstantVariable
            and not self.variable.is_realized()
            and self.variable.peek_type() is int
            and self.variable.source.guard_source.is_unspecialized_nn_module()
        )

    @property
    def is_opaque(self) -> bool:
        return self.items is None and self.node is None and not self.is_constant

    @property
    def is_current(self) -> bool:
        """Whether no tensor in it has since been reshaped or given a history."""
        return all(
            x.variable.proxy.node is x.node and facts_of(x.node) == x.facts
            for x in self.walk()
            if x.node is not None
        )

    def rebuilt(self, leaf: Callable[[Form], Any]) -> Any:
        if self.items is None:
            return leaf(self)
        items = [item.rebuilt(leaf) for item in self.items]
        if self.variable is None:
            return items
        if type(self.variable) is vt.ConstDictVariable:
            entries = dict(zip(items[::2], items[1::2], strict=True))
            return self.variable.clone(items=entries, mutation_type=vt.ValueMutationNew())
        mutation = vt.ValueMutationNew() if self.is_mutable else None
        return type(self.variable)(items, mutation_type=mutation)


class Pairing:
    """Which of a later call's tensors stands for which of the recorded call's."""

    def __init__(self) -> None:
        self.variables: dict[fx.Node, Any] = {}
        self._forth: dict[int, Any] = {}
        self._back: dict[int, Any] = {}

    def add(self, old: Form, new: Form) -> bool:
        """False if traced code could tell the two apart."""
        if old.items is not None or new.items is not None:
            return (
                old.items is not None
                and new.items is not None
                and (type(old.variable), len(old.items)) == (type(new.variable), len(new.items))
                and all(map(self.add, old.items, new.items))
            )
        if old.node is not None and new.node is not None:
            return old.facts == new.facts and self.bind(old.node, new.variable)
        if old.is_constant and new.is_constant:
            return are_equal(old.variable.value, new.variable.value)
        return old.variable.unwrap() is new.variable

    def bind(self, node: fx.Node, variable: Any) -> bool:
        old, new = example(node), example(variable.proxy.node)
        known = self.variables.setdefault(node, variable)
        # Dynamo answers `is` by the identity of the fakes.
        return not isinstance(old, Tensor) or (
            example(known.proxy.node) is new
            and self._forth.setdefault(id(old), new) is new
            and self._back.setdefault(id(new), old) is old
        )


def facts_of(node: fx.Node) -> Any:
    return _facts(example(node))


def _facts(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return describe(value)
    if type(value) is not vt.FakeTensor or value.is_nested:
        return type(value), tuple(map(str, value.shape)), value.dtype, value.requires_grad
    if value.constant is not None:  # whose value Dynamo may use
        return id(value)
    flags = value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg()
    return describe(value), flags, isinstance(value, torch.nn.Parameter)


class Fakes:
    """New fakes that are like recorded ones, and share memory among themselves as those do."""

    def __init__(self, tx: Any) -> None:
        self._mode = tx.fake_mode
        self._made: dict[int, Tensor] = {}

    def like(self, old: Tensor) -> Tensor:
        if id(old) not in self._made:
            with self._mode:
                if old._base is not None:
                    layout = old.shape, old.stride(), old.storage_offset()
                    new = self.like(old._base).as_strided(*layout)
                else:
                    kind: Any = {"dtype": old.dtype, "device": old.device}
                    new = torch.empty_strided(old.shape, old.stride(), **kind)
                    new = new.requires_grad_().clone() if old.requires_grad else new
            self._made[id(old)] = new
        return self._made[id(old)]

    def can_make(self, old: Any) -> bool:
        is_plain = type(old) is vt.FakeTensor and old.layout == torch.strided and not old.is_nested
        return is_plain and _facts(self.like(old)) == _facts(old)
