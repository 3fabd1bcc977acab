"""The ops that the padding pass inserts. They have converters, and never run in PyTorch.

A padded dimension is a list of factors, each with its real entries first. An *extent* is a pair of
lists: each factor's size in the bucket, and its true size, which is known only at run time.
"""

from __future__ import annotations

from typing import Any

# The keyword under which any node may be given `[dim, *extent]` for some of its dimensions.
REAL = "real"
# The keyword that tells a node that an `in_range` before it has checked its indices.
CHECKED = "checked"


def bucket_size() -> Any:
    """An expression at the bucket's sizes. Specialising replaces it by that number."""


def reshaped(x: Any) -> Any:
    """The same elements in the result's shape."""


def expanded(x: Any) -> Any:
    """Broadcast to the result's shape."""


def filled(x: Any, value: Any) -> Any:
    """With `value` selected into the junk of the dimensions in REAL."""


def repacked(x: Any, outer: Any, before: Any, after: Any) -> Any:
    """The real entries of one extent, moved to their places in another of the same true size."""


def from_end(index: Any, size: Any, is_element: bool) -> Any:
    """A position that may count from the end. A slice's is clamped, and an element's checked."""


def window(x: Any, dim: int, start: Any, step: int) -> Any:
    """As many entries from `start` on as the result has, even past the end of `x`."""


def placed(source: Any, base: Any, dim: int, start: Any, count: Any, step: int) -> Any:
    """`base`, which may be a number, with `count` entries of `source` from `start` on."""


def joined(parts: Any, dim: int, counts: Any) -> Any:
    """The first `counts` entries of each part, end to end."""


def remapped(x: Any, dim: int, how: str, size: Any, shift: Any) -> Any:
    """Reads `size` entries at positions less `shift`: "flip", "wrap", "reflect" or "replicate"."""


def remapped_back(grad: Any, dim: int, how: str, size: Any, shift: Any) -> Any:
    """The transpose of `remapped`."""


def in_range(index: Any, size: Any, wraps: bool, is_index_error: bool) -> Any:
    """The index, checked against a true size. With `wraps`, negative ones count from the end."""


def renumbered(index: Any, before: Any, after: Any) -> Any:
    """Flat positions in a box of the sizes `before`, as positions in one of the sizes `after`."""


def adaptive_means(x: Any, dim: int, size: Any, count: Any, is_backward: bool) -> Any:
    """Adaptive average pooling of `size` entries to `count` along `dim`, or its transpose."""
