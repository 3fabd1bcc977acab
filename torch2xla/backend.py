"""The torch.compile backend. Dynamo finds it through the torch_dynamo_backends entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from torch2xla import _torch
from torch2xla.graph.capture import capture
from torch2xla.graph.checkpointing import save_random_draws
from torch2xla.graph.whole_ops import keep_ops_whole
from torch2xla.options import Options, parse_options
from torch2xla.runtime import fallback, memory
from torch2xla.runtime.executor import CompiledGraph


def xla_jax(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_dynamo_graph(module, example_inputs, parse_options(options, mode))


# torch.compiler.reset() calls this.
xla_jax.reset = fallback.forget_reports  # type: ignore[attr-defined]


def compile_dynamo_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    # Before autograd holds the parameters, their old memory can still be let go.
    with _torch.neutral_dispatch():
        for example in example_inputs:
            memory.realign(example)

    def compile_aten_graph(aten_module: fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(capture(aten_module), options)

    # No decompositions here: fallbacks, dispatch modes and messages all see the user's own ops.
    compiler = _torch.aot_autograd(
        fw_compiler=compile_aten_graph,
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    keep_ops_whole(module)
    return compiler(module, example_inputs)


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    save_random_draws(joint)
    return _torch.default_partition(joint, *args, **kwargs)
