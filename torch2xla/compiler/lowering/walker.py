"""Walks a specialised graph and calls one converter per node."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from torch2xla.compiler.lowering.arguments import converter_arguments
from torch2xla.compiler.lowering.blocks import repeated_blocks
from torch2xla.compiler.lowering.boundaries import to_compute_once, to_round
from torch2xla.converters import TABLE, Context, Target, fences
from torch2xla.converters.context import NO_FAILURE
from torch2xla.converters.dtypes import cast, jax_dtype, to_numpy
from torch2xla.converters.real import Real
from torch2xla.errors import CompileError, Error, explain, summary, user_line
from torch2xla.graph.facts import facts
from torch2xla.graph.ops import is_getitem, is_write, op_name, outputs, placeholders, where
from torch2xla.graph.padded_ops import REAL
from torch2xla.graph.spec import TensorSpec, spec_of


@dataclass(frozen=True)
class Check:
    """A condition on the data that eager raises for, such as an index in range."""

    error: type[Exception]
    message: str
    stack_trace: str | None
    # On CUDA, eager does not wait to learn of it either.
    asserts: bool

    def exception(self) -> Exception:
        return self.error(explain(self.message, user_line(self.stack_trace), ""))


class Walker:
    """One trace of one or more graphs, with the random state and the checks that they share."""

    def __init__(
        self,
        target: Target,
        key: Array | None = None,
        default_dtype: torch.dtype | None = None,
        zero: Array | None = None,
    ) -> None:
        self.target, self._default_dtype = target, default_dtype or torch.get_default_dtype()
        self.checks: list[Check] = []
        self.keys_drawn = 0
        self.users_ops: set[str] = set()
        # The least code among failed checks, an index into `checks`. None if there are none.
        self.failure: Array | None = None
        self._key = key
        # Made outside every loop, where XLA could compile it into one function with its readers.
        self._zero = fences.hidden_zero() if zero is None else zero
        self._folds: list[Array] = []
        self._node: fx.Node | None = None

    def run(self, graph: fx.Graph, args: Sequence[Any], is_last: bool = False) -> list[Any]:
        """The new value of each input that is written, then the graph's flat outputs.

        `is_last` says that they leave the program, so that no arithmetic reads them.
        """
        values = dict(zip(placeholders(graph), args, strict=True))
        written = {}
        # Elsewhere, converters read past a block's inputs, to what made an attention mask.
        blocks = repeated_blocks(graph) if self.target.platform == "cpu" else {}
        ends = {block.nodes[-1]: block for block in blocks}
        inside = {node for block in blocks for node in block.nodes}
        functions = {body: _Shared(self, body) for _, body in blocks.values()}
        rounded = to_round(graph, has_readers=not is_last)
        # A block's own walk sees to the values that it reads itself.
        own = (set(block.nodes) for block in blocks)
        hidden = {node for nodes in own for node in nodes if not nodes.isdisjoint(node.users)}
        may_be_cpu = self.target.platform in ("cpu", "any")
        once = to_compute_once(graph, rounded, hidden) if may_be_cpu else ()

        def keep(node: fx.Node, value: Any) -> None:
            if isinstance(value, Array):
                value = self._rounded(value) if node in rounded and node not in inside else value
                value = fences.computed_once(value) if node in once else value
            values[node] = value

        with (
            jax.default_matmul_precision(self.target.matmul_precision),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            for node in graph.nodes:
                if (block := ends.get(node)) is not None:
                    path, body = blocks[block]
                    with jax.named_scope(path):
                        found = functions[body]([values[x] for x in block.inputs])
                    for result, value in zip(block.results, found, strict=True):
                        keep(result, value)
                elif node in inside:
                    continue
                elif node.op == "get_attr":
                    values[node] = _constant(facts(node).constant)
                elif is_write(node):
                    written[node.args[0]] = values[node.args[1]]
                elif is_getitem(node):
                    keep(node, values[node.all_input_nodes[0]][node.args[1]])
                elif node.op == "call_function":
                    keep(node, self._convert(node, values))
        results = [values[out] if isinstance(out, fx.Node) else out for out in outputs(graph)]
        return [*(written[node] for node in placeholders(graph) if node in written), *results]

    def _convert(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        converter = TABLE.find(node.target)
        assert converter is not None, f"{node.target} was not legalised"
        self._node = node
        if not converter.builtin:
            self.users_ops.add(op_name(node.target))
        traced_op, _, path = facts(node).origin
        try:
            with jax.named_scope(path) if path else nullcontext():
                lookup = values.__getitem__
                args, kwargs = converter_arguments(converter, node, lookup, self._default_dtype)
                extents: Any = fx.node.map_arg(node.kwargs.get(REAL, ()), lookup)
                kwargs.pop(REAL, None)
                result = converter.fn(
                    Context(node, self.target, self, Real(extents), lookup), *args, **kwargs
                )
                return _conform(result, spec_of(node), bool(converter.promote))
        except CompileError as error:  # in a control-flow body
            error.op = traced_op
            raise
        except Error:
            raise
        except Exception as error:
            cause = f"The converter for {op_name(node.target)} failed: {summary(error)}"
            remedy = (
                "Please report this."
                if converter.builtin
                else "Correct the function given to register_converter."
            )
            failure = CompileError(explain(cause, where(node), remedy))
            failure.op, failure.reason = traced_op, f"its converter raised {summary(error)}"
            raise failure from error

    def _rounded(self, x: Array) -> Array:
        if x.dtype == jnp.bfloat16 and self.target.is_one_cpu:
            return x  # The conversion from float32, which our options keep, is fence enough.
        is_arithmetic = jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize > 1
        return fences.rounded(x, self._zero) if is_arithmetic else x

    def next_key(self) -> Array:
        if self._key is None:
            assert self._node is not None
            cause = f"{op_name(self._node.target)} draws random numbers, and no rng_key was given."
            remedy = "Pass rng_key=jax.random.key(seed), or put the model in eval mode."
            raise Error(explain(cause, where(self._node), remedy))
        self.keys_drawn += 1
        return self._numbered_key(self._key, self.keys_drawn)

    def _numbered_key(self, key: Array, number: int) -> Array:
        key = jax.random.fold_in(key, number)
        for fold in self._folds:
            key = jax.random.fold_in(key, fold)
        return key

    def check(
        self, ok: Array, error: type[Exception], message: str, node: fx.Node, asserts: bool
    ) -> None:
        code = len(self.checks)
        self.checks.append(Check(error, message, facts(node).origin.stack_trace, asserts))
        self.report(lax.select(jnp.all(ok), np.int32(NO_FAILURE), np.int32(code)))

    def report(self, failure: Array) -> None:
        self.failure = failure if self.failure is None else lax.min(self.failure, failure)

    def call(
        self, graph: fx.Graph, args: Sequence[Any], fold: Array | None = None, is_last: bool = False
    ) -> tuple[list[Any], Array]:
        """Runs a graph inside JAX control flow, where its failure must be carried out by hand."""
        outer = self.failure, self._folds
        self.failure = None
        self._folds = self._folds if fold is None else [*self._folds, fold]
        try:
            results = self.run(graph, args, is_last)
            return results, jnp.int32(NO_FAILURE) if self.failure is None else self.failure
        finally:
            self.failure, self._folds = outer


class _Shared:
    """A repeated block as a function that JAX traces and lowers once, and XLA inlines."""

    def __init__(self, outer: Walker, graph: fx.Graph) -> None:
        self._outer, self._may_draw = outer, True

        def block(key: Array | None, zero: Array, *args: Any) -> tuple[list[Any], Array | None]:
            walker = Walker(outer.target, key, outer._default_dtype, zero)
            walker.users_ops = outer.users_ops
            walker.checks = outer.checks
            results = walker.run(graph, args)
            self._may_draw = walker.keys_drawn > 0
            return results, walker.failure

        self._function = jax.jit(block)

    def __call__(self, args: list[Any]) -> list[Any]:
        outer, key = self._outer, self._outer._key
        if key is not None and self._may_draw:
            key = outer._numbered_key(key, outer.keys_drawn + 1)
        results, failure = self._function(key, outer._zero, *args)
        outer.keys_drawn += self._may_draw
        if failure is not None:
            outer.report(failure)
        return results


def _constant(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return jnp.asarray(to_numpy(value), jax_dtype(value.dtype))


def _conform(result: Any, spec: Any, may_cast: bool) -> Any:
    """Checks a converter's result against what torch says the op gives."""
    if isinstance(spec, tuple):
        if not isinstance(result, (tuple, list)) or len(result) != len(spec):
            raise TypeError(f"it must return {len(spec)} results")
        return tuple(_conform(r, s, may_cast) for r, s in zip(result, spec, strict=True))
    if not isinstance(spec, TensorSpec):
        return result
    if not hasattr(result, "shape"):
        raise TypeError(f"it returned {type(result).__name__} in place of an array")
    dtype = jax_dtype(spec.dtype)
    if may_cast:
        result = cast(result, dtype)
    if result.shape != spec.shape or result.dtype != dtype:
        raise TypeError(
            f"it returned {result.dtype}{list(result.shape)}, "
            f"where torch gives {dtype}{list(spec.shape)}"
        )
    if not isinstance(result, Array):
        return jnp.asarray(result)
    # A weakly typed array would take on the dtype of whatever it meets next.
    return lax.convert_element_type(result, dtype) if result.weak_type else result
