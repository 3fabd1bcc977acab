"""What `plan` found, as plain data and as text. Every size is for one card."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import jax

from torch2xla.compiler.executable import device_bytes
from torch2xla.tools.planning.hlo import Launches
from torch2xla.tools.report import amount

_TOTALS = ("fits", "temporary_bytes", "kernels", "attention", "collectives")


@dataclass(frozen=True)
class ProgramPlan:
    input_bytes: int
    # Without the state that is updated in place.
    output_bytes: int
    temporary_bytes: int
    kernels: int
    # How many attentions, forward or backward, take each form.
    attention: dict[str, int]
    collectives: dict[str, int]

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> ProgramPlan:
        sizes, launches = device_bytes(compiled), Launches(compiled.as_text() or "")
        return cls(
            *(sizes["inputs"], sizes["new outputs"], sizes["temporaries"]),
            *(launches.kernels, launches.attention, launches.collectives),
        )


@dataclass(frozen=True, repr=False)
class Plan:
    gpu: str
    count: int
    # The part of the card that XLA may take.
    usable_bytes: int
    peak_bytes: int
    programs: list[ProgramPlan]
    fallbacks: list[str]

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.usable_bytes

    @property
    def temporary_bytes(self) -> int:
        return max(program.temporary_bytes for program in self.programs)

    @property
    def kernels(self) -> int:
        return sum(program.kernels for program in self.programs)

    @property
    def attention(self) -> dict[str, int]:
        return _added(program.attention for program in self.programs)

    @property
    def collectives(self) -> dict[str, int]:
        return _added(program.collectives for program in self.programs)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready data."""
        return {**{name: getattr(self, name) for name in _TOTALS}, **asdict(self)}

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield (
            f"{'Fits' if self.fits else 'Does not fit'} on {self.count} x {self.gpu}: the peak is "
            f"{amount(self.peak_bytes, 'B')} of {amount(self.usable_bytes, 'B')}"
            f"{' on each card' if self.count > 1 else ''}. Compiled, and not run."
        )
        for number, program in enumerate(self.programs, 1):
            yield f"\nProgram {number}: {program.kernels} kernels"
            yield (
                f"  memory: {amount(program.input_bytes, 'B')} in, "
                f"{amount(program.output_bytes, 'B')} out, "
                f"{amount(program.temporary_bytes, 'B')} temporary"
            )
            for title in ("attention", "collectives"):
                if counts := getattr(program, title):
                    yield f"  {title}: " + ", ".join(f"{n} {name}" for name, n in counts.items())
        yield from (f"\n{message}" for message in self.fallbacks)
        if self.fallbacks:
            yield "\nPyTorch saw zeros in place of XLA's results, so later sizes may be off."


def _added(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter()))
