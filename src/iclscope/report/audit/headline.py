"""An audit's first lines: is the model of use, with which prompt, and for how many rows?"""

from iclscope.report.audit.advice import Record, answered, points, written


def headline(summary: Record) -> list[dict[str, str]]:
    questions = {
        "Does it beat the majority baseline?": _baseline,
        "Which prompt should be used?": _prompt,
        "What share can be automated?": _share,
    }
    return answered(questions, summary)


def _baseline(summary: Record) -> tuple[str, str]:
    """Where labels are uneven, plain accuracy rewards ignoring the rare ones."""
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
    lead, level = chosen["over_majority"], 0
    if summary["uneven"] and chosen["balanced"]["chance"] < 1:
        lead, level = chosen["balanced"], chosen["balanced"]["chance"]
        evidence = (
            f"The labels are uneven. {rows} its balanced accuracy is {written(lead)}, where always "
            f"giving the commonest label has {level:.0%}. Its plain accuracy is {accuracy}, where "
            f"that baseline has {chosen['majority']:.0%}."
        )
    measure = " in balanced accuracy" if level else ""
    if lead["low"] > level:
        return f"The model beats the majority baseline{measure}.", evidence
    if lead["high"] < level:
        return f"The model is worse than the majority baseline{measure}.", evidence
    return f"The model does not clearly beat the majority baseline{measure}.", evidence


def _prompt(summary: Record) -> tuple[str, str]:
    chosen = summary["chosen"]
    examples = {0: "no examples", 1: "1 example"}.get(
        chosen["shots"], f"{chosen['shots']} examples"
    )
    if not chosen["chosen_on"]:
        return f"No prompt was chosen: predictor.json holds the first, with {examples}.", (
            f"Choosing one and testing it needs {chosen['rows_needed']} labelled texts among the "
            f"items, and there are {summary['labelled']}."
        )
    bias = ", and its bias divided out" * chosen["calibrated"]
    return f"Use the prompt in predictor.json, with {examples}{bias}.", (
        f"Of {chosen['candidates']} candidates it had the best {chosen['chosen_by']} on "
        f"{chosen['chosen_on']:,} other rows. On the test rows its gain over the first prompt "
        f"tried is {points(chosen['over_first'])} points."
    )


def _share(summary: Record) -> tuple[str, str]:
    if not (selective := summary["chosen"]["selective"]):
        return "No share can be shown to be safe.", "That needs labelled rows."
    met = [row for row in selective["at"] if row["share"]]
    if not met:
        strictest, loosest = selective["at"][0], selective["at"][-1]
        lowest = min(level["bound"] for level in selective["levels"])
        return f"No share can be automated with an error under {loosest['max_error']:.0%}.", (
            f"The lowest error that the test rows support is {lowest:.0%}. One of "
            f"{strictest['max_error']:.0%} needs at least {strictest['rows_needed']} answered test "
            "rows with none wrong."
        )
    shares = (
        f"{written(row['share']) if row['share'] else 'none'} at {row['max_error']:.0%}"
        for row in selective["at"]
    )
    share, error = met[0]["share"]["value"], met[0]["max_error"]
    return f"About {share:.0%} of the rows can be automated with an error under {error:.0%}.", (
        f"Run iclscope predict with --max-error {error}. With {selective['confidence']:.0%} "
        f"confidence in the error, it answers {', '.join(shares)}."
    )
