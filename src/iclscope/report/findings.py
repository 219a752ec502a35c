"""What happened in a run, in plain words. The surest evidence that the folder holds leads."""

import math
from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

from iclscope.evaluation.phases import SURE_AT_FIRST
from iclscope.report import grid
from iclscope.report.ceiling import at_ceiling, ceiling_caveats
from iclscope.report.words import terms_of
from iclscope.runs.folder import Results
from iclscope.runs.formats import Row
from iclscope.settings import spelled

ENOUGH = 20  # Queries in a subset, for its accuracy to be worth quoting.
_PHASES = {
    "untrained": "The model has not begun to learn",
    "learning": "The model is still learning",
    "memorising": "The model is memorising",
    "generalising": "The model is generalising",
}
_ACCURATE = 0.9
_POOR = 0.5
_SETTLED = 0.25  # Of the highest AU. An exact predictor with less is sure of its answers.
_DELAY = 3  # Held-out accuracy that comes this many times as late as training accuracy is delayed.
_NEAR = 0.25  # A position within this of 0 or 1 is at that predictor's end of the line.
_FEW_PROMPTS = 32


@dataclass(frozen=True)
class Finding:
    """`caveats` are what a reader must know before quoting the rest."""

    headline: str
    evidence: str
    caveats: list[str]

    def __str__(self) -> str:
        return f"{self.headline}. {self.evidence}"


def finding(run: Results) -> Finding:
    """The headline is the phase, or something more exact that agrees with it."""
    phase, reason = run.summary["phase"], run.last.get("reason")
    closer, agrees = _PHASES[phase], {phase}
    if run.has("doubt"):
        evidence = _watched(run)
    elif sweep := next((p["rows"] for p in run.probes.values() if "length" in p["rows"][0]), None):
        closer, agrees = _in_context(grid.rise_with_examples(sweep).clear, phase)
        evidence = f"{_few_shot(sweep)} {_beside_exact(run)}"
    elif _has_sure_answers(run):
        evidence = f"{_uncertainty(run)} {_accuracy(run)}"
    else:
        (closer, agrees), evidence = _predictor_reached(run), _losses(run)
    headline = closer if phase in agrees or reason is None else _PHASES[phase]
    return Finding(headline, f"{reason or ''} {evidence}".strip(), _caveats(run))


def departures_of(run: Results, but: Container[str] = ()) -> list[str]:
    """`key=value` for each setting that is not the paper's. A file is named without its folder."""
    entries = (entry for entry in run.setup["departures"] if entry["key"] not in but)
    return [f"{entry['key']}={PurePath(spelled(entry['here'])).name}" for entry in entries]


def copying_ceiling(run: Results, rows: list[Row]) -> list[float]:
    """For each row of a modular run, the accuracy of a model that copies a multiple of an example's
    answer where it can, and otherwise guesses."""
    if "prompts_no_ratio" not in rows[0]:
        return []
    miss = 1 - 1 / int(run.config["task"]["p"])
    return [1 - miss * row["prompts_no_ratio"] / row["prompts"] for row in rows]


def _has_sure_answers(run: Results) -> bool:
    """Whether a prompt settles its answer, so that accuracy tells the run's story."""
    task = run.setup["task"]
    if not run.has("accuracy") or _started_from(run):
        return False
    exact = run.setup["references"][task["seen"]].values()
    least = min((e["total"] for e in exact if e["total"] is not None), default=math.inf)
    highest = max(run.series(task["seen"], "aleatoric"))
    return least <= _SETTLED * highest and not run.has("sequence_loss")


def _started_from(run: Results) -> str | None:
    named = run.config.get("train", {}).get("start_from")
    return None if named == "null" else named


def _ends(run: Results, role: str) -> tuple[Row, Row]:
    rows = run.rows_of(run.setup["task"][role])
    return rows[0], rows[-1]


def _divergences(run: Results, row: Row) -> dict[str, float]:
    """From each exact predictor that is defined on some of the row's prompts."""
    found = {n: row.get(terms_of(run).divergence(n)) for n in run.setup["task"]["references"]}
    return {name: value for name, value in found.items() if value is not None}


def _in_context(learns: bool, phase: str) -> tuple[str, set[str]]:
    """A headline, and the phases that it agrees with."""
    if not learns:
        return "The model shows no clear learning in context", {"untrained", "learning"}
    has = "has begun to learn" if phase == "learning" else "learns"
    return f"The model {has} in context", {"learning", "generalising"}


def _predictor_reached(run: Results) -> tuple[str, set[str]]:
    """A headline, and the phases that it agrees with. A predictor counts once training has halved
    the distance to it."""
    task, title = run.setup["task"], terms_of(run).title
    (first, last), seen = _ends(run, "held_out"), _ends(run, "seen")
    if not _divergences(run, last) or _started_from(run):
        words = f"The model's loss on {task['splits'][task['held_out']]} has"
        if last["loss"] < first["loss"]:
            return f"{words} fallen", {"learning", "generalising"}
        return f"{words} not fallen", {"untrained"}

    def approached(before: Row, after: Row) -> list[str]:
        start = _divergences(run, before)
        return [n for n, now in _divergences(run, after).items() if now < start[n] / 2]

    near, position = approached(first, last), last.get("memorisation")
    if not (near or approached(*seen)):
        return "The model is not yet near an exact predictor", {"untrained", "learning"}
    if "generalising" in near and (position or 0) < _NEAR:
        return f"The model generalises, toward {title('generalising')}", {"generalising"}
    if position is None:
        return f"The model has moved toward {title((near or approached(*seen))[0])}", {"learning"}
    # Such a model was never trained on new tasks, so there it need only lean the same way.
    if position > 0.5 and (seen[1]["memorisation"] or 0) > 1 - _NEAR:
        return f"The model has memorised its tasks, like {title('memorising')}", {"memorising"}
    return f"The model is between {title('memorising')} and {title('generalising')}", {"learning"}


def _losses(run: Results) -> str:
    task, terms, (first, last) = run.setup["task"], terms_of(run), _ends(run, "held_out")
    exact = run.setup["references"][task["held_out"]]
    known = {name: scores["loss"] for name, scores in exact.items() if scores["loss"] is not None}
    losses = " and ".join(f"{loss:.3f} for {terms.title(name)}" for name, loss in known.items())
    words = (
        f"On {task['splits'][task['held_out']]} its loss went from {first['loss']:.3f} to "
        f"{last['loss']:.3f}{f', against {losses}' if losses else ''}."
    )
    if gaps := [f"{gap:.2g} from {terms.title(n)}" for n, gap in _divergences(run, last).items()]:
        words += f" Its {terms.distance} is {' and '.join(gaps)}."
    if last.get("memorisation") is None:
        return words
    if (apart := exact["memorising"].get(terms.divergence("generalising"))) is not None:
        words += f" Those two are {apart:.2g} apart."
    seen = _ends(run, "seen")[1]["memorisation"]
    also = "" if seen is None else f", and on {task['splits'][task['seen']]} at {seen:.2f}"
    return (
        f"{words} On the line from {terms.title('generalising')} (0) to "
        f"{terms.title('memorising')} (1), the model stands at {last['memorisation']:.2f}{also}."
    )


def _few_shot(rows: list[Row]) -> str:
    lengths = list(grid.by_length(rows))

    def change(rise: grid.Rise) -> str:
        verdict = "a rise past the 95% intervals" if rise.clear else "no clear rise"
        return f"from {rise.first:.2f} to {rise.last:.2f}, {verdict}"

    words = (
        "From no example to the most that fit, accuracy on prompts from seen concepts goes "
        f"{change(grid.rise_with_examples(rows))}."
    )
    if len(lengths) > 1:
        words += (
            f" From examples of {lengths[0]} tokens to {lengths[-1]}, at n = "
            f"{grid.shared_examples(rows)}, it goes {change(grid.rise_with_length(rows))}."
        )
    return words


def _beside_exact(run: Results) -> str:
    task, references = run.setup["task"], run.setup["references"]
    seen, held_out = (run.summary["final"][task[role]] for role in ("seen", "held_out"))
    documents, prompts = (references[task[role]]["memorising"] for role in ("seen", "held_out"))
    words = (
        f"Its loss on new documents is {seen['sequence_loss']:.2f} nats a token, and the exact "
        f"predictor's is {documents['sequence_loss']:.2f}."
    )
    if held_out["kl_memorising"] is None:
        return words
    return (
        f"{words} On the readings' prompts the two score {held_out['accuracy']:.2f} and "
        f"{prompts['accuracy']:.2f}, at a KL of {held_out['kl_memorising']:.2f} nats."
    )


def _uncertainty(run: Results) -> str:
    summary, task = run.summary, run.setup["task"]
    seen, held_out = (summary["final"][task[role]] for role in ("seen", "held_out"))
    subject = f"Epistemic uncertainty (EU) on {task['splits'][task['held_out']]}"
    peak, collapse = (summary["events"][name] for name in ("eu_peak", "eu_collapse"))
    if summary["phase"] == "untrained":
        return "Epistemic uncertainty says nothing yet."
    if at_ceiling(run)[-1]:
        return f"{subject} is {held_out['epistemic']:.2g} nats, which mostly measures the prior."
    if summary["phase"] == "memorising":
        return (
            f"{subject} is {held_out['epistemic']:.2g} nats, against {seen['epistemic']:.2g} on "
            "training prompts."
        )
    if peak is None:
        return f"{subject} is {held_out['epistemic']:.2g} nats, and has not passed a peak."
    steps, values = (run.series(task["held_out"], metric) for metric in ("step", "epistemic"))
    share = held_out["epistemic"] / values[steps.index(peak)]
    after = "has not collapsed" if collapse is None else f"collapsed at step {collapse:,}"
    return f"{subject} peaked at step {peak:,} and {after}, ending at {share:.0%} of its peak."


def _accuracy(run: Results) -> str:
    summary, task = run.summary, run.setup["task"]
    seen, held_out = (summary["final"][task[role]]["accuracy"] for role in ("seen", "held_out"))
    reached, peak = summary["events"]["accuracy_90"], summary["events"]["eu_peak"]
    where = "on " + task["splits"][task["held_out"]] if summary["phase"] == "untrained" else "there"
    if reached is None:
        return f"Accuracy {where} is {held_out:.2f}, against {seen:.2f} on training prompts."
    order = ""
    if peak is not None and peak != reached and not at_ceiling(run)[-1]:
        order = (
            f" ({abs(reached - peak):,} steps {'after' if peak < reached else 'before'} the peak)"
        )
    return f"Accuracy {where} reached 0.90 at step {reached:,}{order} and ended at {held_out:.2f}."


def _watched(run: Results) -> str:
    phase, best = run.summary["phase"], run.summary.get("best_step")
    *_, since = takewhile(lambda row: row["phase"] == phase, reversed(run.rows))
    words = f"It has read as {phase} since step {since['step']:,}."
    if "best_step" not in run.summary:  # An earlier release named none.
        return words
    if best is None:
        return f"{words} It cannot tell which reading is the best."
    last = best == run.summary["steps"]
    return f"{words} The best reading is {'the last' if last else f'that of step {best:,}'}."


def _accuracy_caveats(run: Results) -> list[str]:
    summary, task = run.summary, run.setup["task"]
    final, notes = summary["final"][task["held_out"]], []
    accuracy = final["accuracy"]
    fitted = next(
        (r["step"] for r in run.rows_of(task["seen"]) if r["accuracy"] >= _ACCURATE), None
    )
    if fitted and (reached := summary["events"]["accuracy_90"]):
        verdict = (
            "generalisation was delayed"
            if reached >= _DELAY * fitted
            else "there was no long delay"
        )
        notes.append(f"Accuracy on training prompts reached 0.90 at step {fitted:,}, so {verdict}.")
    for name, phrase in task["subsets"].items():
        if accuracy >= _POOR and final[f"prompts_{name}"] < ENOUGH:
            notes.append(
                f"This says little about {phrase}: they are {final[f'prompts_{name}']} of the "
                f"{final['prompts']:,} scored."
            )
        elif accuracy >= _POOR:
            notes.append(
                f"On {phrase} ({final[f'prompts_{name}']:,} of {final['prompts']:,}), "
                f"accuracy is {final[f'accuracy_{name}']:.2f}."
            )
    return notes


def _monitor_caveats(run: Results) -> list[str]:
    seen, held_out = (run.summary["final"][split] for split in ("seen", "held_out"))
    notes = []
    if held_out.get("skill") is None:
        notes.append("No held-out label was read, so a sure and wrong model can pass unnoticed.")
    if run.summary["phase"] == "memorising":
        notes.append("Held-out prompts of another kind than the training prompts look the same.")
    if seen.get("skill") is None:
        notes.append("The training prompts had no labels, so confidence stands in for skill.")
        if max(run.series("seen", "doubt")) < SURE_AT_FIRST:
            notes.append(
                "The model was fairly sure from the first reading on, as a pretrained one is. The "
                "phase speaks only of what it has learned since."
            )
    if (prompts := min(seen["prompts"], held_out["prompts"])) < _FEW_PROMPTS:
        notes.append(f"A split has only {prompts} prompts, so chance alone can open a gap.")
    return notes


def _undefined(run: Results) -> list[str]:
    exact = run.setup["references"][run.setup["task"]["held_out"]].get("memorising", {})
    if not exact.get("undefined"):
        return []
    return [
        f"{exact['undefined']:.0%} of the prompts have probability zero under every concept, so "
        "the exact predictor is undefined on them. Set task.smoothing=0.01 or task.restart=true."
    ]


def _caveats(run: Results) -> list[str]:
    summary, notes = run.summary, []
    if summary["steps"] < summary["planned_steps"]:
        notes.append(
            f"The run is unfinished, at step {summary['steps']:,} of {summary['planned_steps']:,}."
        )
    if source := _started_from(run):
        notes.append(f"It began from the weights of the run {PurePath(source).name}.")
    if ends := run.setup.get("extended_from"):
        notes.append(
            f"It was trained on after ending at step {' and '.join(f'{end:,}' for end in ends)}, "
            "where its learning rate rose again. One run of this length would differ."
        )
    notes += ceiling_caveats(run)
    if run.has("doubt"):
        notes += _monitor_caveats(run)
    elif _has_sure_answers(run):
        notes += _accuracy_caveats(run)
    if "reason" not in run.last:
        notes.append(
            f"An earlier release named the phase `{summary['phase']}`, from uncertainty alone. "
            "Where the figures say otherwise, trust them."
        )
    elif (other := run.last["label_free_phase"]) != summary["phase"]:
        notes.append(
            f"Without held-out labels the phase would be `{other}`. {run.last['label_free_reason']}"
        )
    if run.has("sequence_loss"):
        notes += _undefined(run)
    if (share := run.last.get("initial_curvature_share", 0)) > 0.5:
        notes.append(
            f"{share:.0%} of the posterior's curvature is still its initial value, so EU reflects "
            "the chosen noise more than the data. Compare it only at equal ess and hess_init."
        )
    if departures := len(run.setup["departures"]):
        notes.append(
            f"The run departs from the paper's set-up in {departures} "
            f"setting{'s' * (departures > 1)}, which the report lists."
        )
    return notes
