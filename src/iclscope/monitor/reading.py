"""`Reading`: what a user is told of one evaluation by a `Monitor`."""

import math
from dataclasses import asdict, dataclass
from typing import get_args

from iclscope.evaluation.records import Phase, ReadingRow, number_of, value_of


@dataclass(frozen=True)
class Reading:
    """One evaluation of a model by a `Monitor`: its phase, the reason, and the figures behind it.

    The figures are means over the held-out prompts, or over the seen ones where the name says so.
    Uncertainty is in nats for a classifier, and is a variance for a regressor.

    Attributes:
        step: The training step.
        phase: "untrained", "learning", "memorising" or "generalising".
        total: The uncertainty of the prediction that is averaged over the posterior.
        aleatoric: The part of that which the draws from the posterior have in common.
        epistemic: The part of it which is their disagreement.
        doubt: The share of the answer's entropy or variance that the prompt leaves open.
        shift: How far held-out features lie from the training features.
        seen_aleatoric: `aleatoric` on the seen prompts.
        seen_epistemic: `epistemic` on the seen prompts.
        seen_doubt: `doubt` on the seen prompts.
        error: Why the evaluation failed, if it did. The figures are then NaN, and the phase is the
            last one known.
        reason: Why it is this phase, in a sentence or two.
        label_free_phase: The phase by all but the held-out labels. Without them, it is `phase`.
        skill: The held-out skill score, 0 at chance and 1 at best. Without held-out labels it is an
            estimate, or NaN where the evidence is too weak for one. `reason` then says how many
            labelled rows would settle it.
        seen_skill: The skill score on the seen prompts.

    Example:
        >>> import torch
        >>> x, new = torch.randn(2, 100, 4)
        >>> y = torch.randint(3, (100,))
        >>> reading = iclscope.Monitor(torch.nn.Linear(4, 3), seen=(x, y), held_out=new).observe(0)
        >>> print(reading)
        step 0: untrained. ...
        >>> reading.scalars()["monitor/epistemic"] == reading.epistemic
        True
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
    reason: str = ""
    label_free_phase: Phase | None = None
    skill: float = math.nan
    seen_skill: float = math.nan

    def scalars(self) -> dict[str, float]:
        """Collect the figures for a logger.

        Returns:
            A dict with `monitor/NAME` for each figure that is known, and `monitor/PHASE` as 0 or 1
            for each phase.
        """
        numbers = {
            name: value
            for name, value in asdict(self).items()
            if isinstance(value, float) and not math.isnan(value)
        }
        numbers |= {phase: float(phase == self.phase) for phase in get_args(Phase)}
        return {f"monitor/{name}": value for name, value in numbers.items()}

    def __eq__(self, other: object) -> bool:
        """Two figures that are both unknown count as equal, though NaN equals nothing."""
        return isinstance(other, Reading) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __str__(self) -> str:
        if self.error:
            return f"step {self.step:,}: no reading. {self.error}"
        text = f"step {self.step:,}: {self.phase}. {self.reason}"
        if self.label_free_phase in (None, self.phase):
            return text
        return f"{text} Without held-out labels: {self.label_free_phase}."


def reading_of(seen: ReadingRow, held_out: ReadingRow) -> Reading:
    """The `Reading` of the two rows that are stored for a step."""
    skill = value_of(held_out, "skill")
    if skill is None:
        skill = held_out.get("estimated_skill")
    return Reading(
        step=held_out["step"],
        phase=held_out["phase"],
        total=number_of(held_out, "total"),
        aleatoric=number_of(held_out, "aleatoric"),
        epistemic=number_of(held_out, "epistemic"),
        doubt=held_out["doubt"],
        shift=held_out["shift"],
        seen_aleatoric=number_of(seen, "aleatoric"),
        seen_epistemic=number_of(seen, "epistemic"),
        seen_doubt=seen["doubt"],
        reason=held_out["reason"],
        label_free_phase=held_out["label_free_phase"],
        skill=math.nan if skill is None else skill,
        seen_skill=held_out.get("training_skill", math.nan),
    )
