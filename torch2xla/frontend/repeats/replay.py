"""Adds to the trace what a recorded call did, for another block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from torch2xla._compat._torch import variables as vt
from torch2xla.frontend.repeats.recording import Recording, Update, require, source_of
from torch2xla.frontend.repeats.sources import Move, Objects, is_under
from torch2xla.frontend.repeats.values import Fakes, Form, Pairing, facts_of
from torch2xla.tracing.blocks import example

# Takes the interpreter, a cache, and the arguments of its `update`. Gives the result and its nodes.
Updater = Callable[[Any, Any, list[Any], dict[str, Any]], tuple[Any, list[fx.Node]]]


class Replay:
    def __init__(
        self, tx: Any, recording: Recording, pairing: Pairing, move: Move, objects: Objects
    ) -> None:
        """Makes the block's weights inputs of the graph, which does no harm if it goes unused."""
        self._tx, self._recording, self._pairing = tx, recording, pairing
        self._move, self._objects = move, objects
        self._fakes = Fakes(tx)
        self._copies: dict[fx.Node, fx.Node] = {}
        self._stacks: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._guards = []
        for guard in recording.guards:
            if guard.create_fn_name() == "TENSOR_MATCH":
                self._read(guard.originating_source)
            else:
                self._guards.append(guard)
        given = {x.node for x in recording.given}
        for node, facts in recording.outside_nodes.items():
            if node in given:
                continue
            new = node
            if is_under(source_of(node), recording.path):
                pairing.variables[node] = weight = self._read(source_of(node))
                new = weight.proxy.node
            require(facts_of(new) == facts, "a tensor that it reads differs")

    def run(self, module: Any, update: Updater) -> Any:
        """If this raises, the trace is left half done."""
        tx, recording = self._tx, self._recording
        vt.install_guard(*map(self._move.guard, self._guards))
        ordered = tx.output.guard_on_key_order
        ordered.update([self._move(source) for source in ordered])
        pending = list(recording.updates)
        source = module.get_nn_module_stack_source()
        with vt.record_nn_module_stack(str(id(module.value)), source, tx, module.value):
            for node in (None, *recording.nodes):
                if node in recording.own_nodes:
                    self._copy(node)
                while pending and pending[0].after is node:
                    self._update(pending.pop(0), update)
        return recording.result.rebuilt(self._variable)

    def _read(self, source: Any) -> Any:
        moved = self._move(source)
        require(isinstance(value := self._objects.at(moved), Tensor), "it lacks a tensor")
        return vt.VariableBuilder(self._tx, moved)(value)

    def _node(self, old: fx.Node) -> fx.Node:
        if old in self._copies:
            return self._copies[old]
        variable = self._pairing.variables.get(old)
        return old if variable is None else variable.proxy.node

    def _copy(self, node: fx.Node) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._node)
        copy = self._tx.output.current_tracer.create_node(node.op, node.target, args, kwargs)
        copy.meta = {**node.meta, **copy.meta}
        self._place(copy, node)
        self._copies[node] = copy

    def _variable(self, form: Form) -> Any:
        node, known = form.node, self._pairing.variables
        if node is None:
            if form.is_index:
                source = self._move(form.variable.source)
                return vt.LazyConstantVariable.create(self._objects.at(source), source)
            return form.variable
        if node in self._copies and node not in known:
            copy, value = self._copies[node], example(node)
            if isinstance(value, Tensor):
                variable = vt.tensor_variable(self._tx, copy, self._fakes.like(value))
            else:
                variable = vt.SymNodeVariable(fx.Proxy(copy, self._tx.output.current_tracer), value)
            self._pairing.bind(node, variable)
        return known.get(node, form.variable)

    def _update(self, recorded: Update, update: Updater) -> None:
        values = recorded.args.rebuilt(self._variable)
        count = len(values) - len(recorded.names)
        kwargs = dict(zip(recorded.names, values[count:], strict=True))
        result, nodes = update(self._tx, recorded.cache, values[:count], kwargs)
        require(self._pairing.add(recorded.result, Form.of(result)), "its cache differs")
        # They were traced with none of the block's own frames around them.
        for node, like in zip(nodes, recorded.nodes, strict=False):
            self._place(node, like)
            if node.target == like.target:
                node.stack_trace = like.stack_trace

    def _place(self, node: fx.Node, like: fx.Node) -> None:
        """Notes the modules that it is in. A switch such as `no_grad` has none."""
        if (old := like.meta.get("nn_module_stack")) is None:
            return
        if (stack := self._stacks.get(tuple(old.items()))) is None:
            stack = self._stacks[tuple(old.items())] = dict(self._tx.nn_module_stack)
            key, (path, _) = next(reversed(stack.items()))
            (_, (old_path, _)), *inner = list(old.items())[self._recording.depth :]
            for inner_key, (inner_path, kind) in inner:
                stack[f"{inner_key}/{key}"] = inner_path.replace(old_path, path, 1), kind
        node.meta["nn_module_stack"] = stack
