"""The summary of a run's readings: its events, its phase and its last figures."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from iclscope.evaluation.phases import Signal, find_events, find_phase


def summarise(
    rows: Sequence[Mapping[str, Any]],
    seen: str,
    held_out: str,
    seconds: float,
    steps: int | None = None,
    planned_steps: int | None = None,
) -> dict[str, Any]:
    """`seen` and `held_out` name two of the rows' splits. Rows may carry a phase of their own.

    Of the events and the phase, only `accuracy_90` reads a label.
    """
    trained, tested = ([row for row in rows if row["split"] == name] for name in (seen, held_out))
    history = [
        Signal(a["step"], a["epistemic"], a["aleatoric"], b["epistemic"], b["aleatoric"])
        for a, b in zip(trained, tested, strict=True)
    ]
    accurate = next((row["step"] for row in tested if (row["accuracy"] or 0) >= 0.9), None)
    last = rows[-1]["step"]
    return {
        "steps": steps or last,
        "planned_steps": planned_steps or last,
        "seconds": round(seconds, 2),
        "phase": rows[-1].get("phase") or find_phase(history),
        "events": {**asdict(find_events(history)), "accuracy_90": accurate},
        "final": {
            row["split"]: {key: value for key, value in row.items() if key != "split"}
            for row in rows
            if row["step"] == last
        },
    }
