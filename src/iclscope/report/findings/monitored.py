"""What a `Monitor` saw, in plain words."""

import math
from itertools import takewhile

from iclscope.evaluation.phases import SURE_AT_FIRST
from iclscope.runs.folder import Run

_HEADLINES = {
    "untrained": "The model has become no surer since the monitor began",
    "learning": "The model is learning",
    "memorising": "The model is memorising",
    "generalising": "The model is generalising",
}
_FEW_PROMPTS = 32


def headline(run: Run) -> str:
    return _HEADLINES[run.summary["phase"]]


def evidence(run: Run) -> str:
    seen, held_out = (run.summary["final"][split] for split in ("seen", "held_out"))
    phase, highest = run.summary["phase"], max(run.series("seen", "doubt"))
    *_, since = takewhile(lambda row: row["phase"] == phase, reversed(run.rows))
    words = (
        f"Its doubt is {seen['doubt']:.2f} on training prompts, where it was {highest:.2f} at "
        f"most, and {held_out['doubt']:.2f} on held-out prompts."
    )
    if phase != "untrained":
        bound = run.setup["thresholds"]["shift"]
        side = "past" if held_out["shift"] > bound else "within"
        words += (
            f" The shift of the held-out features is {held_out['shift']:.2f}, {side} the bound "
            f"of {bound:g}."
        )
    return f"{words} It has read as {phase} since step {since['step']:,}."


def caveats(run: Run) -> list[str]:
    seen, held_out = (run.summary["final"][split] for split in ("seen", "held_out"))
    notes = ["No held-out label was read, so a model that is sure and wrong can pass unnoticed."]
    if run.summary["phase"] == "memorising":
        notes.append("Held-out prompts of another kind than the training prompts look the same.")
    if run.setup["thresholds"]["sure"] is None:
        notes.append(
            "A regressor with no variance of its own looks the same whether it fits signal or "
            "noise, so it is never called generalising. Compare seeds with iclscope.Ensemble."
        )
    elif run.real and run.summary["phase"] == "generalising":
        notes.append(
            "A regressor that has fitted a small data set point by point looks the same, even if "
            "the points are noise."
        )
    if max(run.series("seen", "doubt")) < SURE_AT_FIRST:
        notes.append(
            "The model was fairly sure from the first reading on, as a pretrained one is. The "
            "phase speaks only of what it has learned since."
        )
    if (prompts := min(seen["prompts"], held_out["prompts"])) < _FEW_PROMPTS:
        notes.append(f"A split has only {prompts} prompts, so chance alone can open a gap.")
    ceiling = math.log(int(run.config["monitor"]["samples"]))
    if not run.real and seen["epistemic"] > ceiling / 2:
        notes.append(
            "EU is over half of its ceiling even on training prompts, so it measures the prior "
            "more than the data. The phase does not rest on it. If seen is a small sample of "
            "the training data, pass total."
        )
    return notes
