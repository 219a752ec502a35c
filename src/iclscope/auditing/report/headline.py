"""An audit's first lines: is the model of use, with which prompt, and for how many rows?"""

from iclscope.auditing.report.advice import Record, answered, points, written

_NOTABLE = 0.01  # The share of rows with no answer that is worth a mention.


def headline(summary: Record) -> list[dict[str, str]]:
    questions = {
        "Does it beat the majority baseline?": _baseline,
        "Which prompt should be used?": _prompt,
        "What share can be automated?": _share,
    }
    return answered(questions, summary)


def warning(summary: Record) -> str | None:
    """Why the chosen prompt should not be used, if the test rows show it to be of no use."""
    chosen = summary["chosen"]
    if chosen["accuracy"] is None or _sign(summary) > 0 or _useful_bounds(summary):
        return None
    if chosen["only_answer"] is not None:
        return f"Do not use this model: its answer to every test row was “{chosen['only_answer']}”."
    if _sign(summary) < 0:
        return "Do not use this model: always giving the commonest label does better."
    return "Do not rely on this model yet: it is not shown to beat the commonest label."


def _lead(summary: Record) -> tuple[Record, float]:
    """The estimate to judge by, and the baseline's value of it, which is 0 for a difference.

    Where labels are uneven, plain accuracy rewards ignoring the rare ones.
    """
    chosen = summary["chosen"]
    if summary["uneven"] and chosen["balanced"]["chance"] < 1:
        return chosen["balanced"], chosen["balanced"]["chance"]
    return chosen["over_majority"], 0


def _sign(summary: Record) -> int:
    """1 if the model beats the baseline, −1 if it is worse, and 0 if the test rows cannot tell."""
    lead, level = _lead(summary)
    if lead["low"] is None:
        return 0
    return (lead["low"] > level) - (lead["high"] < level)


def _useful_bounds(summary: Record) -> list[Record]:
    """The bounds that some rows meet, less any that the commonest label might meet as well."""
    met = [row for row in summary["chosen"]["selective"]["at"] if row["share"]]
    return met if _sign(summary) > 0 else [row for row in met if not row["trivial"]]


def _baseline(summary: Record) -> tuple[str, str]:
    chosen = summary["chosen"]
    if chosen["accuracy"] is None:
        return "Without labels, the model cannot be judged.", "Label some of the rows."
    low, high = chosen["interval"]
    accuracy = written({"value": chosen["accuracy"], "low": low, "high": high})
    rows = f"On {chosen['tested_on']:,} test rows"
    evidence = (
        f"{rows} its accuracy is {accuracy}, and always giving the commonest label scores "
        f"{chosen['majority']:.0%}."
    )
    lead, level = _lead(summary)
    if level:
        evidence = (
            f"The labels are uneven. {rows} its balanced accuracy is {written(lead)}, where always "
            f"giving the commonest label has {level:.0%}. Its plain accuracy is {accuracy}, where "
            f"that baseline has {chosen['majority']:.0%}."
        )
    if chosen["unanswered"] >= _NOTABLE:
        evidence += f" The {chosen['unanswered']:.0%} that it gives no answer to count as wrong."
    relation = {1: "beats", -1: "is worse than", 0: "does not clearly beat"}[_sign(summary)]
    measure = " in balanced accuracy" if level else ""
    return f"The model {relation} the majority baseline{measure}.", evidence


def _prompt(summary: Record) -> tuple[str, str]:
    chosen = summary["chosen"]
    examples = {0: "no examples", 1: "1 example"}.get(
        chosen["shots"], f"{chosen['shots']} examples"
    )
    bias = ", and its bias divided out" * chosen["calibrated"]
    if chosen["chosen_on"]:
        caveat = "" if _sign(summary) > 0 else ", but only with --max-error"
        verdict = f"Use the prompt in predictor.json, with {examples}{bias}{caveat}."
        evidence = (
            f"Of {chosen['candidates']} candidates it had the best {chosen['chosen_by']} on "
            f"{chosen['chosen_on']:,} other rows. On the test rows its gain over the first prompt "
            f"tried is {points(chosen['over_first'])} points."
        )
    else:
        verdict = f"No prompt was chosen: predictor.json holds the first, with {examples}."
        evidence = (
            f"Choosing one and testing it needs {chosen['rows_needed']} labelled items with few "
            f"copies, and the items have {summary['labelled']} labelled texts."
        )
    if not (against := warning(summary)):
        return verdict, evidence
    which = f"the best of {chosen['candidates']} candidates" if chosen["chosen_on"] else "the first"
    return against, (
        "Try another model, template or label names, or more labelled rows. "
        f"The prompt in predictor.json is {which}, with {examples}{bias}."
    )


def _share(summary: Record) -> tuple[str, str]:
    chosen = summary["chosen"]
    if not (selective := chosen["selective"]):
        return "No share can be shown to be safe.", "That needs labelled rows."
    if useful := _useful_bounds(summary):
        return _automated(useful[0], chosen)
    if any(row["share"] for row in selective["at"]):
        return "No share should be automated.", (
            "Its error is low only because one label is so common. Always giving that label is "
            f"wrong on {1 - chosen['majority']:.0%} of the test rows."
        )
    strictest, loosest = selective["at"][0], selective["at"][-1]
    lowest = min(level["bound"] for level in selective["levels"])
    return f"No share can be automated with an error under {loosest['max_error']:.0%}.", (
        f"The lowest error that the test rows support is {lowest:.0%}. One of "
        f"{strictest['max_error']:.0%} needs at least {strictest['rows_needed']} answered test "
        "rows, with different texts and none wrong."
    )


def _automated(strictest: Record, chosen: Record) -> tuple[str, str]:
    selective = chosen["selective"]
    shares = (
        f"{written(row['share']) if row['share'] else 'none'} at {row['max_error']:.0%}"
        for row in selective["at"]
    )
    share, error = strictest["share"]["value"], strictest["max_error"]
    verdict = f"About {share:.0%} of the rows can be automated with an error under {error:.0%}"
    if missed := " and ".join(f"“{label}”" for label in chosen["missed"]):
        verdict += f", but the model misses most rows of {missed}"
    return f"{verdict}.", (
        f"Run iclscope predict with --max-error {error}. With {selective['confidence']:.0%} "
        f"confidence in the error, it answers {', '.join(shares)}."
    )
