"""Which bucket serves a call. Counted work decides, never a timing, so runs repeat.

A size is first rounded up coarsely. Each call then credits the finer buckets, and its exact sizes,
with the work that they would have saved. One that has repaid its compile gets a program.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import sympy

from torch2xla.bounded import BoundedTable
from torch2xla.graph.symbols import Sizes, free_symbols
from torch2xla.passes.padding.cost import Work
from torch2xla.passes.padding.pad import Padded

# One value for each of a segment's symbols. As a choice, None stands for the call's exact sizes.
Bucket = tuple[int, ...]

SMALLEST_BUCKET = 8
# Buckets are powers of two, then have two and four to an octave.
LEVELS = 3
# What compiling costs, in the operations that two CPU cores would do in that time.
COMPILE_WORK, COMPILE_WORK_PER_OP = 1e10, 5e8
ACCELERATOR_SPEEDUP = 100
# A program also serves later calls and later processes, so this share of its cost repays it.
REPAYING_SHARE = 1 / 3
# Padding itself adds selections to a program, and copies to a call.
PADDING_SHARE, PADDING_WORK = 0.05, 5e6
# A finer program must also save this share of all work, over this many of its own calls.
MIN_SHARE_SAVED, MIN_CALLS = 0.015, 8
# A call is far smaller than its program if it wastes this share of it.
FAR_SMALLER = 0.7
# In compiles, the most that a first call may waste.
LARGE_WASTE = 4
# How far past a rounded size to look for one that suits the graph's arithmetic.
_SEARCHED = 64
_REMEMBERED = 4096


def rounded_up(size: int, level: int) -> int:
    power = 1 << max(size - 1, 0).bit_length()
    if level == 0:
        return max(power, SMALLEST_BUCKET)
    step = max(power >> (level + 1), 1)
    return -(-size // step) * step


@dataclass
class _Point:
    """One set of sizes, true or of a bucket."""

    sizes: Sizes
    work: float
    is_valid: bool
    # Of true sizes: the buckets from coarse to fine, and which of those with programs cover it.
    ladder: list[Bucket] | None = None
    is_covered_by: dict[Bucket, bool] = field(default_factory=dict)


@dataclass
class _Credit:
    work_before: float
    saved: float = 0
    calls: int = 0


class Buckets:
    def __init__(
        self,
        padded: Padded,
        symbols: Sequence[sympy.Symbol],
        work: Work,
        given: Iterable[int] | None,
        multiples: Mapping[sympy.Symbol, int],
        is_cpu: bool,
    ) -> None:
        """`given` are the user's buckets. A mesh needs its batch to be one of `multiples`."""
        self.padded, self._symbols, self._work = padded, symbols, work
        self._given, self._multiples = sorted(map(int, given or ())), multiples
        price = COMPILE_WORK + COMPILE_WORK_PER_OP * work.op_count
        self._price = price if is_cpu else price * ACCELERATOR_SPEEDUP
        in_shapes = free_symbols([*padded.factors, *itertools.chain(*padded.claims)])
        self._exact = [i for i, s in enumerate(symbols) if s not in padded.symbols]
        self._rounded = [i for i, s in enumerate(symbols) if s in padded.symbols & in_shapes]
        # Other symbols are strides, offsets and numbers, for which any one value will do.
        self._first: Bucket | None = None
        self._points: BoundedTable[Bucket, _Point] = BoundedTable(_REMEMBERED)
        self._credits: BoundedTable[object, _Credit] = BoundedTable(_REMEMBERED)
        self._work_done = 0.0

    def at(self, sizes: Bucket) -> Sizes:
        return self._point(sizes).sizes

    def exact_part(self, sizes: Bucket) -> Bucket:
        return tuple(sizes[i] for i in self._exact)

    def choose(self, sizes: Bucket, compiled: Iterable[Bucket]) -> Bucket | None:
        """The bucket for this call. If it is not among those compiled, it is due to be."""
        point, ladder = self._point(sizes), self._ladder(sizes)
        if not ladder or self._is_given(sizes):
            return next(iter(ladder), None)
        covering = [bucket for bucket in compiled if self._covers(bucket, sizes)]
        if not covering:
            # So large a call may have no memory to spare, so its first bucket is a finer one.
            affordable = point.work + LARGE_WASTE * self._price
            cheap = (b for b in ladder if self._point(b).work < affordable)
            return next(cheap, ladder[-1])
        serving = min(covering, key=self._padded_work)
        cost = self._padded_work(serving)
        self._work_done += cost
        finer: dict[Bucket | None, float] = {b: self._padded_work(b) for b in ladder}
        if self._divides(sizes):
            finer[None] = point.work
        due = [
            b
            for b, work in finer.items()
            if self._is_repaid((b or sizes, not b, serving), cost, work)
        ]
        if due:
            return min(due, key=finer.__getitem__)
        # A call far smaller than any program does not wait for others like it.
        saved = cost - finer[ladder[0]]
        is_far_smaller = saved > max(
            self._price, FAR_SMALLER * cost, MIN_SHARE_SAVED * self._work_done
        )
        return ladder[0] if is_far_smaller else serving

    def like(self, sizes: Bucket, earlier: Mapping[sympy.Basic, int]) -> Bucket | None:
        """The bucket with the values that an earlier program of this call had, if that works."""
        bucket = list(self._base(sizes))
        for i in self._rounded:
            bucket[i] = earlier.get(self._symbols[i], sizes[i])
        return tuple(bucket) if self._covers(tuple(bucket), sizes) else None

    def _is_repaid(self, change: object, cost: float, work: float) -> bool:
        if work >= cost:
            return False
        credit = self._credits.obtain(change, lambda: _Credit(self._work_done - cost))
        credit.saved += cost - work
        credit.calls += 1
        work_since = self._work_done - credit.work_before
        wanted = max(REPAYING_SHARE * self._price, MIN_SHARE_SAVED * work_since)
        return credit.saved >= wanted and credit.calls >= MIN_CALLS

    def _padded_work(self, bucket: Bucket) -> float:
        return self._point(bucket).work * (1 + PADDING_SHARE) + PADDING_WORK

    def _point(self, sizes: Bucket) -> _Point:
        def make() -> _Point:
            at = Sizes(dict(zip(self._symbols, sizes, strict=True)))
            is_valid = self.padded.is_valid(at)
            return _Point(at, self._work.at(at) if is_valid else 0, is_valid)

        return self._points.obtain(sizes, make)

    def _covers(self, bucket: Bucket, sizes: Bucket) -> bool:
        point = self._point(sizes)
        if bucket not in point.is_covered_by:
            point.is_covered_by[bucket] = self._fits(bucket, sizes)
        return point.is_covered_by[bucket]

    def _fits(self, bucket: Bucket, sizes: Bucket) -> bool:
        wide, true = self._point(bucket), self._point(sizes)
        return (
            self.exact_part(bucket) == self.exact_part(sizes)
            and wide.is_valid
            and true.is_valid
            and self.padded.covers(wide.sizes, true.sizes)
        )

    def _divides(self, sizes: Bucket) -> bool:
        return all(sizes[i] % self._multiples.get(self._symbols[i], 1) == 0 for i in self._rounded)

    def _is_given(self, sizes: Bucket) -> bool:
        return bool(self._given) and all(sizes[i] <= self._given[-1] for i in self._rounded)

    def _base(self, sizes: Bucket) -> Bucket:
        self._first = self._first or sizes
        counted = {*self._exact, *self._rounded}
        return tuple(n if i in counted else self._first[i] for i, n in enumerate(sizes))

    def _ladder(self, sizes: Bucket) -> list[Bucket]:
        point = self._point(sizes)
        if point.ladder is None:
            levels = range(LEVELS) if point.is_valid else ()
            found = (self._bucket(sizes, lambda n, k=k: rounded_up(n, k)) for k in levels)  # type: ignore[misc]
            point.ladder = [b for b in dict.fromkeys(found) if self._fits(b, sizes)]
        return point.ladder

    def _bucket(self, sizes: Bucket, round_up: Callable[[int], int]) -> Bucket:
        """Rounds all sizes. If the graph cannot take that, finds the nearest for one at a time."""
        base, wanted = self._base(sizes), {}
        for i in self._rounded:
            size = next((n for n in self._given if n >= sizes[i]), None) or round_up(sizes[i])
            wanted[i] = size + -size % self._multiples.get(self._symbols[i], 1)
        whole = tuple(wanted.get(i, n) for i, n in enumerate(base))
        if self._fits(whole, sizes):
            return whole
        for i, size in wanted.items():
            step = self._multiples.get(self._symbols[i], 1)
            above = range(size, size + min(size, _SEARCHED * step) + 1, step)
            below = range(size - step, max(sizes[i], size - _SEARCHED * step), -step)
            tried = ((*base[:i], n, *base[i + 1 :]) for n in (*above, *below))
            base = next((bucket for bucket in tried if self._fits(bucket, sizes)), base)
        return base
