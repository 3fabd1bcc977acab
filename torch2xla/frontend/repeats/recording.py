"""What one call of a block did to the trace, and whether another block's call would do the same."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch2xla._compat import _torch
from torch2xla._compat._torch import variables as vt
from torch2xla.frontend.repeats.sources import Move, Objects, alias_in, is_under, path_of
from torch2xla.frontend.repeats.twins import Twins
from torch2xla.frontend.repeats.values import Fakes, Form, Pairing, facts_of
from torch2xla.tracing.blocks import example

# Guards that hold for an object's twin. Any other may be about its identity.
_STRUCTURAL_GUARDS = frozenset(
    """
    CLOSURE_MATCH CONSTANT_MATCH DICT_CONTAINS DICT_KEYS_MATCH DICT_NOT_CONTAINS DUPLICATE_INPUT
    EMPTY_NN_MODULE_HOOKS_DICT EQUALS_MATCH NOT_NONE_MATCH NOT_PRESENT_IN_GENERIC_DICT HASATTR
    SEQUENCE_LENGTH SET_CONTAINS SET_NOT_CONTAINS TENSOR_MATCH TENSOR_SUBCLASS_METADATA_MATCH
    TYPE_MATCH
    """.split()  # noqa: SIM905
)


class Different(Exception):
    """Dynamo has to read this block."""


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Different(otherwise)


class Update(NamedTuple):
    """A call of a key-value cache's `update`. It is not copied, but traced for each block."""

    cache: Any
    args: Form
    names: tuple[str, ...]
    result: Form
    # The block's last node before the call, if any, and the nodes of the call.
    after: fx.Node | None
    nodes: list[fx.Node]


@dataclass(eq=False)
class Recording:
    module: Any
    # The interpreter's state and torch's switches, which the call has to leave as they are.
    state: list[Any]
    # How many mutations the trace had seen before the call, and how many modules it was in.
    first_mutation: int
    depth: int
    updates: list[Update] = field(default_factory=list)
    # The ids of the modules whose attributes it read.
    touched: set[int] = field(default_factory=set)
    reads_cache: bool = False
    args: Form = field(init=False)
    result: Form = field(init=False)
    nodes: list[fx.Node] = field(init=False)
    all_guards: list[Any] = field(init=False)

    @cached_property
    def path(self) -> Any:
        return path_of(self.module)

    @cached_property
    def guards(self) -> list[Any]:
        path = self.path
        return [
            guard
            for guard in self.all_guards
            if is_under(guard.originating_source, path) or is_under(alias_in(guard), path)
        ]

    @cached_property
    def own_nodes(self) -> dict[fx.Node, None]:
        traced = {node for update in self.updates for node in update.nodes}
        return dict.fromkeys(node for node in self.nodes if node not in traced)

    @cached_property
    def given(self) -> list[Form]:
        """The values that come from outside: as arguments, or from the cache."""
        forms = (self.args, *(update.result for update in self.updates))
        return [x for form in forms for x in form.walk()]

    @cached_property
    def handed_out(self) -> list[Form]:
        forms = (self.result, *(update.args for update in self.updates))
        return [x for form in forms for x in form.walk()]

    @cached_property
    def outside_nodes(self) -> dict[fx.Node, Any]:
        """The nodes that it reads or passes on and did not make, with their facts."""
        read = [x for node in self.own_nodes for x in node.all_input_nodes]
        read += [x.node for x in self.handed_out if x.node is not None]
        return {node: facts_of(node) for node in read if node not in self.own_nodes}

    def check_repeatable(self, tx: Any, visible: dict[int, Any]) -> None:
        """`visible` has the variables that it could reach other than as a tensor argument."""
        require(not self.reads_cache, "it reads its cache")
        for node in self.own_nodes:
            require(node.op in ("call_function", "call_method"), "it has a body or a constant")
            require(not node.meta.get("unbacked_bindings"), "a size in it depends on data")
            require(node.target != "requires_grad_", "it makes a leaf")
        known = {x.node for x in self.given} | set(nodes_among(visible))
        for node in self.outside_nodes:
            is_size = isinstance(example(node), SymInt) and not is_under(source_of(node), self.path)
            is_input = node.op == "placeholder" and isinstance(example(node), Tensor)
            require(node in known or is_size or is_input, "it reads a changing number")

        arguments = {id(x.variable) for x in self.given} | visible.keys()
        indices = [x for update in self.updates for x in update.args.items or () if x.is_index]
        for x in self.handed_out:
            if x.variable is not None and x not in indices:
                is_passed_on = id(x.variable.unwrap()) in arguments
                require(is_passed_on or not x.is_opaque, "it hands out an object")
                require(not (is_passed_on and x.is_mutable), "it hands a container on")
        made = [id(x.variable) for x in self.handed_out if x.is_mutable]
        require(len(made) == len(set(made)), "it hands out a container twice")
        outside = (example(node) for node in self.outside_nodes)
        memory = {_torch.storage_id(x) for x in outside if type(x) is vt.FakeTensor}
        fakes = Fakes(tx)
        for x in self.handed_out:
            if x.node in self.own_nodes and isinstance(value := example(x.node), Tensor):
                require(fakes.can_make(value), "its result is no plain tensor")
                require(not has_free_unbacked_symbols(value), "its result's size depends on data")
                require(_torch.storage_id(value) not in memory, "its result is a view of an input")

    def check_arguments(self, args: Form, visible: dict[int, Any]) -> Pairing:
        pairing = Pairing()
        require(pairing.add(self.args, args), "its arguments differ")
        # A tensor that it could also reach in another way need not have been the argument.
        reachable = {id(example(node)) for node in nodes_among(visible)}
        for old, variable in pairing.variables.items():
            if (new := variable.proxy.node) is not old and isinstance(example(old), Tensor):
                require(old.op != "placeholder" != new.op, "its argument is an input of the graph")
                fakes = {id(example(old)), id(example(new))}
                require(reachable.isdisjoint(fakes), "its argument is stored elsewhere")
        require(
            all(x.is_current for x in self.handed_out if x.node in self.own_nodes),
            "the recorded result has been changed",
        )
        return pairing

    def check_module(self, module: Any, move: Move, objects: Objects, effects: Any) -> None:
        """That it has a twin of all that was read, and that only its own path leads there."""
        twins, path = Twins(self.module.value, module.value), path_of(module)
        require(twins.are_alike, "its attributes differ")
        require(
            twins.differences.isdisjoint(self._names_read), "it reads an attribute that differs"
        )
        require(twins.firsts.keys().isdisjoint(self._identities(objects)), "its identity counts")

        routes = objects.routes()
        for own, home in ((twins.firsts, self.path), (twins.seconds, path)):
            # From its parent, code could reach a block that is not itself.
            require(id(objects.at(home.base.base)) not in self.touched, "it reads its parent")
            siblings = routes.get(id(objects.at(home.base)), {}).values()
            require(not any(is_under(s, self.path) for s in siblings), "it holds its siblings")
            for key in own.keys() & routes.keys():
                is_private = all(is_under(s, home) for s in routes[key].values())
                require(is_private, "a part of it is also reached from outside")
                is_changed = own[key] in effects and effects.is_modified(effects[own[key]])
                require(not is_changed, "a part of it has been changed")
        for key in twins.firsts.keys() & routes.keys():
            if len(routes[key]) > 1:
                moved = {id(objects.at(move(source))) for source in routes[key].values()}
                require(len(moved) == 1, "it shares other parts")

    @cached_property
    def _names_read(self) -> set[Any]:
        sources = (guard.originating_source for guard in self.guards)
        keys = (getattr(s, name, None) for s in sources for name in ("member", "index"))
        return {key for key in keys if isinstance(key, str)}

    def _identities(self, objects: Objects) -> set[int]:
        special = (g for g in self.guards if g.create_fn_name() not in _STRUCTURAL_GUARDS)
        return {id(objects.at(guard.originating_source)) for guard in special}


def source_of(node: fx.Node) -> Any:
    return node.meta["grapharg"].source if node.op == "placeholder" else None


def nodes_among(variables: dict[int, Any]) -> list[fx.Node]:
    kinds = (vt.TensorVariable, vt.SymNodeVariable)
    return [x.proxy.node for x in variables.values() if issubclass(type(x), kinds)]
