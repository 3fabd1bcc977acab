"""The torch.compile backend. Dynamo finds it through the torch_dynamo_backends entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from torch2xla.capture.dynamo_graphs import compile_dynamo_graph
from torch2xla.capture.linking import reset
from torch2xla.options import parse_options


def xla_jax(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    return compile_dynamo_graph(module, example_inputs, parse_options(options, mode)).run


# torch.compiler.reset() calls this.
xla_jax.reset = reset  # type: ignore[attr-defined]
