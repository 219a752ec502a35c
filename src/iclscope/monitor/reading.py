"""What a `Monitor` tells its user at one step."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

from iclscope.evaluation.phases import Phase


@dataclass(frozen=True)
class Reading:
    """Means over held-out prompts, or over seen ones where the name says so.

    `doubt` is the share of the answer's entropy or variance that the prompt leaves open, and
    `shift` how far held-out features lie from the training features. If the reading failed,
    `error` says why, the numbers are NaN and the phase is the last one known.
    """

    step: int
    phase: Phase
    total: float = math.nan
    aleatoric: float = math.nan
    epistemic: float = math.nan
    doubt: float = math.nan
    shift: float = math.nan
    seen_aleatoric: float = math.nan
    seen_epistemic: float = math.nan
    seen_doubt: float = math.nan
    error: str | None = None

    def scalars(self) -> dict[str, float]:
        """For a logger: `monitor/NAME` for each number, and 0 or 1 for each phase."""
        numbers = {name: value for name, value in asdict(self).items() if isinstance(value, float)}
        numbers |= {phase: float(phase == self.phase) for phase in get_args(Phase)}
        return {f"monitor/{name}": value for name, value in numbers.items()}

    def __str__(self) -> str:
        if self.error:
            return f"step {self.step:,}: no reading. {self.error}"
        return (
            f"step {self.step:,}: {self.phase}. Seen, held out: doubt {self.seen_doubt:.2f}, "
            f"{self.doubt:.2f}; EU {self.seen_epistemic:.2g}, {self.epistemic:.2g}. "
            f"Shift {self.shift:.2f}."
        )


def reading_of(seen: Mapping[str, Any], held_out: Mapping[str, Any]) -> Reading:
    """From the two rows that are stored for a step."""
    shared = ("aleatoric", "epistemic", "doubt")
    reading = Reading(**{k: held_out[k] for k in ("step", "phase", "total", "shift", *shared)})
    return replace(reading, **{f"seen_{name}": seen[name] for name in shared})
