"""When a new shape has recurred enough to repay its compile. Counts decide, so runs repeat."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable

# A shape is due when it makes up this many of the latest calls, as in a steady workload...
RECENT_CALLS = 16
RECENT_USES = 4
# ...or when it has come this often in all, however thinly spread among other shapes.
TOTAL_USES = 32
_REMEMBERED_SHAPES = 4096


class Recurrence:
    def __init__(self) -> None:
        self._recent: deque[Hashable] = deque(maxlen=RECENT_CALLS - 1)
        self._totals: OrderedDict[Hashable, int] = OrderedDict()

    def note(self, shape: Hashable) -> None:
        self._recent.append(shape)
        self._totals[shape] = self._totals.pop(shape, 0) + 1
        if len(self._totals) > _REMEMBERED_SHAPES:
            self._totals.popitem(last=False)

    def is_due(self, shape: Hashable) -> bool:
        """Whether to compile for a call that has not been noted yet."""
        return (
            self._recent.count(shape) + 1 >= RECENT_USES
            or self._totals.get(shape, 0) + 1 >= TOTAL_USES
        )

    def forget(self, shape: Hashable) -> None:
        self._totals.pop(shape, None)
