"""The sizes that programs are compiled for, and when one more program is worth its compile.

A size is rounded up to a power of two, and runs in the cheapest program that it fits. Each call
credits the better programs that it could have had, for a finer rung or for its exact size, with the
work that they would have saved. One is compiled when it is wanted often and has saved a third of
its compile, or at once if it is for a rung and a single call would repay it.

Only counts decide, never a timing, so a job compiles the same programs each time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch2xla._support.bounded import MAX_ENTRIES, BoundedTable

# Level 0 has the powers of two, and each later level a rung halfway between those of the last.
LEVELS = range(3)
# Often is this many of the latest calls, as in a steady workload, or this many in all.
RECENT_USES, RECENT_CALLS, TOTAL_USES = 4, 16, 32
# A program also serves later calls and later processes, so this share of its cost repays it.
_REPAYING_SHARE = 1 / 3
REMEMBERED = 4096


def rung(size: int, level: int = 0, smallest: int = 1) -> int:
    """The least rung that holds `size`."""
    power = 1 << max(size - 1, 0).bit_length()
    step = max(power >> (level + 1), 1)
    return max(-(-size // step) * step, smallest)


def fixed_rung(size: int, smallest: int = 1) -> int:
    """For a caller that pads once, and so cannot refine. A large size wastes under a third."""
    return rung(size, int(size > 8 * smallest), smallest)


@dataclass
class _Credit:
    work_before: float
    saved: float = 0
    uses: int = 0
    latest: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_USES))


class Demand:
    """Credits for the programs that one graph's calls wanted, and that do not exist."""

    def __init__(self) -> None:
        self._credits: BoundedTable[Hashable, _Credit] = BoundedTable(REMEMBERED)
        self._calls, self._work, self._work_before = 0, 0.0, 0.0

    def begin_call(self, work: float = 0) -> None:
        self._calls += 1
        self._work_before, self._work = self._work, self._work + work

    def is_due(
        self, program: Hashable, saved: float = 0, price: float = 0, is_rung: bool = False
    ) -> bool:
        """Credits `program` for this call, once. A call in PyTorch has no `saved` to show."""
        credit = self._credits.obtain(program, lambda: _Credit(self._work_before))
        if self._calls not in credit.latest:
            credit.latest.append(self._calls)
            credit.uses += 1
            credit.saved += saved
        is_recent = credit.latest[0] > self._calls - RECENT_CALLS
        is_often = credit.uses >= (RECENT_USES if is_recent else TOTAL_USES)
        # Programs that each saved less than this would push one another out of their table.
        fair_share = (self._work - credit.work_before) / MAX_ENTRIES
        is_repaid = credit.saved >= max(_REPAYING_SHARE * price, fair_share)
        return (is_often and is_repaid) or (is_rung and saved > price)

    def forget(self, program: Hashable) -> None:
        self._credits.put(program, _Credit(self._work))
