"""Which bucket serves a call. Counted work decides, never a timing, so runs repeat.

A size is first rounded up coarsely. Each call then credits the finer buckets, and its exact sizes,
with the work that they would have saved. One that has repaid its compile gets a program.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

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
# Warming up takes two buckets to an octave if that makes no more programs than this, else one.
FEW_PROGRAMS = 12


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def rounded_up(size: int, level: int) -> int:
    power = power_of_two(size)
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
        # For each value of the exact sizes, the least and the greatest of each other size.
        self._extremes: BoundedTable[Bucket, tuple[Bucket, Bucket]] = BoundedTable()
        # Once warmed up, a call that some program covers never waits for a finer one.
        self.is_settled = False

    def at(self, sizes: Bucket) -> Sizes:
        return self._point(sizes).sizes

    def exact_part(self, sizes: Bucket) -> Bucket:
        return tuple(sizes[i] for i in self._exact)

    def choose(self, sizes: Bucket, compiled: Sequence[Bucket]) -> Bucket | None:
        """The bucket for this call. If it is not among those compiled, it is due to be."""
        if self.is_settled and (serving := self.cheapest(sizes, compiled)):
            return serving
        point, ladder = self._point(sizes), self._ladder(sizes)
        if not ladder or self._is_given(sizes):
            return next(iter(ladder), None)
        if (serving := self.cheapest(sizes, compiled)) is None:
            # So large a call may have no memory to spare, so its first bucket is a finer one.
            affordable = point.work + LARGE_WASTE * self._price
            cheap = (b for b in ladder if self._point(b).work < affordable)
            return next(cheap, ladder[-1])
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

    def cheapest(self, sizes: Bucket, buckets: Iterable[Bucket]) -> Bucket | None:
        covering = (bucket for bucket in buckets if self._covers(bucket, sizes))
        return min(covering, key=self._padded_work, default=None)

    def note(self, sizes: Bucket) -> None:
        low, high = self._extremes.get(self.exact_part(sizes)) or (sizes, sizes)
        widened = tuple(map(min, low, sizes)), tuple(map(max, high, sizes))
        self._extremes.put(self.exact_part(sizes), widened)

    def extremes(self) -> Iterator[tuple[sympy.Symbol, int]]:
        for _, pair in self._extremes.items():
            yield from ((self._symbols[i], sizes[i]) for sizes in pair for i in self._rounded)

    def spanning(self, seen: Mapping[sympy.Symbol, set[int]]) -> list[Bucket]:
        """Buckets for all sizes between the least and the greatest seen, the largest first."""
        found = set()
        for _, (_, example) in self._extremes.items():
            for round_up in (partial(rounded_up, level=1), power_of_two):
                axes = [self._steps(example, i, seen, round_up) for i in range(len(example))]
                if math.prod(map(len, axes)) <= FEW_PROGRAMS:
                    break
            for sizes in itertools.product(*axes):
                if self._fits(bucket := self._bucket(sizes, round_up), sizes):
                    found.add(bucket)
        return sorted(found, key=lambda bucket: (self._padded_work(bucket), bucket), reverse=True)

    def _steps(
        self,
        example: Bucket,
        i: int,
        seen: Mapping[sympy.Symbol, set[int]],
        round_up: Callable[[int], int],
    ) -> list[int]:
        """For each bucket of one size, the largest true value in it that the graph can take."""
        if i not in self._rounded:
            return [example[i]]
        # Sizes of 0 and 1 have graphs of their own.
        low, high = max(min(seen[self._symbols[i]]), 2), max(seen[self._symbols[i]])
        steps: list[int] = []
        while low <= high:
            top = min(self._rounded_size(i, low, round_up), high)
            tried = ((*example[:i], n, *example[i + 1 :]) for n in range(top, low - 1, -1))
            valid = (s[i] for s in itertools.islice(tried, _SEARCHED) if self._point(s).is_valid)
            steps += itertools.islice(valid, 1)
            low = top + 1
        return steps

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

    def _rounded_size(self, i: int, size: int, round_up: Callable[[int], int]) -> int:
        size = next((n for n in self._given if n >= size), None) or round_up(size)
        return size + -size % self._multiples.get(self._symbols[i], 1)

    def _bucket(self, sizes: Bucket, round_up: Callable[[int], int]) -> Bucket:
        """Rounds all sizes. If the graph cannot take that, finds the nearest for one at a time."""
        base = self._base(sizes)
        wanted = {i: self._rounded_size(i, sizes[i], round_up) for i in self._rounded}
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
