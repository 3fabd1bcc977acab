"""The public functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from torch2xla._compat._torch.dynamo import OptimizedModule
from torch2xla.capture.dynamo.compiler import Compiler
from torch2xla.capture.dynamo.settings import Settings
from torch2xla.errors import OptionError, explain, user_line
from torch2xla.module.function import WrappedFunction
from torch2xla.module.pipeline import WrappedPipeline, is_pipeline, wrap_pipeline
from torch2xla.module.wrapper import Wrapper, is_scripted, wrap_module

Model = TypeVar("Model", bound=Callable[..., Any])


def wrap(
    model: Model, fullgraph: bool = False, dynamic: bool | None = None, **options: Any
) -> Model:
    """A module, pipeline or function that behaves like `model` and runs on XLA.

    A module's wrapper shares its weights, attributes and hooks, and `model` itself stays eager.
    Calls, `forward`, children and Hugging Face's `generate` are all compiled. A diffusers or
    transformers pipeline keeps its methods, and the models inside it are compiled.

    `fullgraph` and `dynamic` mean what they do in `torch.compile`, and `options` are the backend's.
    """
    settings = Settings(fullgraph, dynamic, options)
    compiler = compiler_of(model)
    # Freezing again asks for a new snapshot.
    if compiler and settings in (Settings(), compiler.settings) and not settings.options.freeze:
        return model
    original: Any = unwrap(model)
    if isinstance(original, type) or not callable(original):
        cause = f"wrap takes a module or a function, and got {original!r:.80}."
        raise OptionError(explain(cause, user_line(), "Pass an instance of torch.nn.Module."))
    if not isinstance(original, nn.Module):
        if is_pipeline(original):
            return wrap_pipeline(original, Compiler(settings))
        return WrappedFunction(original, Compiler(settings))  # type: ignore[return-value]
    if is_scripted(original):
        cause = "wrap cannot compile a TorchScript module."
        raise OptionError(explain(cause, user_line(), "Pass the module that it was made from."))
    return wrap_module(original, Compiler(settings))


def unwrap(model: Model) -> Model:
    """The original of what `wrap` or `torch.compile` gave. Anything else comes back as it is."""
    inner: Any = model
    while isinstance(inner, Wrapper | OptimizedModule | WrappedFunction | WrappedPipeline):
        inner = (
            inner._orig_mod if isinstance(inner, Wrapper | OptimizedModule) else inner.__wrapped__
        )
    return inner


def compiler_of(fast: Any) -> Compiler | None:
    """None unless `wrap` made it."""
    if isinstance(fast, WrappedFunction):
        return fast._compiler
    return fast._xla_compiler if isinstance(fast, Wrapper | WrappedPipeline) else None
