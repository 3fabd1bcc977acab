"""What `shardings=` means: which mesh axes split each dimension of a weight, cache or batch."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from torch2xla.errors import OptionError, explain, user_line

# For each dimension: None, the name of a mesh axis, or a tuple of names.
Axes = list[Any]

# These split the batch even where a pattern splits weights over them too.
_DATA_AXIS_NAMES = ("data", "batch", "dp", "fsdp")


class Rules:
    def __init__(self, mesh: Mesh, shardings: Any) -> None:
        self.mesh, self._is_fsdp = mesh, shardings == "fsdp"
        self.patterns = dict(shardings) if isinstance(shardings, Mapping) else {}
        for pattern, spec in self.patterns.items():
            self._check_spec(pattern, spec)
        named = {name for spec in self.patterns.values() for name in _axis_names(spec)}
        self.data_axes = tuple(
            a for a in mesh.axis_names if a not in named or a in _DATA_AXIS_NAMES
        )
        self._model_axes = tuple(a for a in mesh.axis_names if a not in self.data_axes)

    def weight(self, names: Sequence[str], shape: Sequence[int]) -> Axes:
        """`names` has several entries for a tied weight. The first pattern to match one wins."""
        axes: Axes = [None] * len(shape)
        if self._is_fsdp:
            if even := [d for d, size in enumerate(shape) if self._divides(self.data_axes, size)]:
                axes[max(even, key=shape.__getitem__)] = self.data_axes
            return axes
        for pattern, spec in self.patterns.items():
            for name in names:
                if matches(pattern, name):
                    self._check_fit(pattern, spec, name, shape)
                    return [*spec, *axes[len(spec) :]]
        return axes

    def batch(self, shape: Sequence[int]) -> Axes:
        """An input with no batch to speak of, such as a mask or a position, stays whole."""
        axes: Axes = [None] * len(shape)
        if shape and self._divides(self.data_axes, shape[0]):
            axes[0] = self.data_axes
        return axes

    def cache(self, shape: Sequence[int]) -> Axes:
        """Keys or values, as (batch, head, position, feature)."""
        axes = self.batch(shape)
        if len(shape) > 1 and self._divides(self._model_axes, shape[1]):
            axes[1] = self._model_axes
        return axes

    def check_batch(self, shapes: Iterable[Sequence[int]]) -> None:
        """Raises unless some input can be split, since every device would do the same work."""
        batches = [shape for shape in shapes if shape and shape[0] > 1]
        ways = self.size(self.data_axes)
        if batches and all(shape[0] % ways for shape in batches):
            shape = max(batches, key=math.prod)
            cause = (
                f"A batch of {shape[0]} (in an input of shape {list(shape)}) does not divide "
                f"among the {ways} devices of the mesh axes {list(self.data_axes)}."
            )
            _fail(cause, f"Use a multiple of {ways}, and drop_last=True in a DataLoader.")

    def check_patterns(self, names: Sequence[str]) -> None:
        for pattern in self.patterns:
            if not any(matches(pattern, name) for name in names):
                cause = f"The pattern {pattern!r} in shardings matches no parameter or buffer."
                _fail(cause, f"The names are those of state_dict(), such as {list(names[:6])}.")

    def _check_spec(self, pattern: Any, spec: Any) -> None:
        if not isinstance(pattern, str) or not isinstance(spec, PartitionSpec):
            cause = f"shardings cannot map {pattern!r} to {spec!r}."
            _fail(cause, "Map each name pattern to a jax.sharding.PartitionSpec.")
        names = _axis_names(spec)
        if len(set(names)) < len(names) or not set(names) <= set(self.mesh.axis_names):
            cause = f"The pattern {pattern!r} in shardings has {spec}."
            _fail(cause, f"Name only the mesh's axes, each once at most: {self.mesh.axis_names}.")

    def _check_fit(self, pattern: str, spec: Any, name: str, shape: Sequence[int]) -> None:
        subject = f"The pattern {pattern!r} in shardings gives {spec} to {name} {list(shape)}"
        if len(spec) > len(shape):
            _fail(f"{subject}, which has fewer dimensions.", "Give it a pattern of its own.")
        for size, axes in zip(shape, spec, strict=False):
            if size % (ways := self.size(_axis_names([axes]))):
                cause = f"{subject}, and {size} does not divide among {ways} devices."
                _fail(cause, "Split another dimension, or leave this weight whole.")

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _divides(self, axes: Sequence[str], size: int) -> bool:
        return bool(axes) and size > 0 and size % self.size(axes) == 0


def matches(pattern: str, name: str) -> bool:
    return any(form.fullmatch(name) for form in _forms(pattern))


@lru_cache(maxsize=1024)
def _forms(pattern: str) -> list[re.Pattern[str]]:
    """The pattern as a glob and as a regular expression, over whole parts of a dotted name."""
    globs = (pattern, f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*")
    forms = [re.compile(fnmatch.translate(glob)) for glob in globs]
    with suppress(re.error):  # "*.weight" is a glob only
        forms.append(re.compile(rf"(.*\.)?(?:{pattern})(\..*)?"))
    return forms


def _axis_names(spec: Any) -> list[Any]:
    groups = (axes if isinstance(axes, tuple) else (axes,) for axes in spec if axes is not None)
    return [name for group in groups for name in group]


def _fail(cause: str, remedy: str) -> None:
    raise OptionError(explain(cause, user_line(), remedy))
