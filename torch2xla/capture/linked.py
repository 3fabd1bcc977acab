"""What a backend gives for a Dynamo graph: how to run it, and how to get that without a trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch2xla.options import Options
from torch2xla.runtime.weights.declaring import Inputs

Run = Callable[..., Any]
Relink = Callable[[Inputs, Options], Run]


class Linked(NamedTuple):
    run: Run
    # It pickles, and gives `run` in a later process. A string says why there is no such thing.
    relink: Relink | str
    # Of the Dynamo graph, by which `verify` compares two traces.
    digest: str | None = None

    def within(self, wrapper: Callable[..., Run], *facts: Any) -> Linked:
        """Has `wrapper(run, *facts)` stand in for `run`, now and in a later process."""
        inner = self.relink
        relink = inner if isinstance(inner, str) else partial(_wrapped, wrapper, facts, inner)
        return Linked(wrapper(self.run, *facts), relink, self.digest)


def _wrapped(
    wrapper: Callable[..., Run], facts: Any, inner: Relink, inputs: Inputs, options: Options
) -> Run:
    return wrapper(inner(inputs, options), *facts)
