"""An audit's first lines: what to ship, for how many rows, at what cost, and what it misses."""

from iclscope.auditing.assessment import BoundResult, ChosenSummary, SelectiveResult
from iclscope.auditing.estimates import from_stored
from iclscope.auditing.report.advice import Answer, answered
from iclscope.auditing.report.words import percent, points, quoted, sign, written, written_share
from iclscope.auditing.summary import Advice, AuditFigures
from iclscope.intervals import StoredEstimate

_NOTABLE = 0.01  # The share of rows with no answer that is worth a mention.
_NOUNS = {"prompt": "model", "rival": "trained rival", "blend": "blend"}


def headline(figures: AuditFigures) -> list[Advice]:
    """Answer the questions that decide whether to ship."""
    questions = {
        "Does it beat the majority baseline?": _baseline,
        "Which predictor should be used?": _predictor,
        "What share can be automated?": _share,
        "Is learning in context worth its cost?": _worth,
        "Is every label found?": _classes,
    }
    return answered(questions, figures)


def warning(figures: AuditFigures) -> str | None:
    """Say why the shipped predictor should not be used, if the test rows show it to be no use."""
    chosen = figures["chosen"]
    if chosen["accuracy"] is None or _against_baseline(figures) > 0 or _useful_bounds(figures):
        return None
    noun = _NOUNS[chosen["kind"]]
    if chosen["only_answer"] is not None:
        return (
            f"Do not use this {noun}: its answer to every test row was “{chosen['only_answer']}”."
        )
    if _against_baseline(figures) < 0:
        return f"Do not use this {noun}: always giving the commonest label does better."
    return f"Do not rely on this {noun} yet: it is not shown to beat the commonest label."


def _lead(figures: AuditFigures) -> tuple[StoredEstimate, float]:
    """The estimate to judge by, and the baseline's value of it, which is 0 for a difference.

    Where labels are uneven, plain accuracy rewards ignoring the rare ones.
    """
    balanced = figures["chosen"]["balanced"]
    over_majority = figures["chosen"]["over_majority"]
    assert balanced
    assert over_majority
    if figures["uneven"] and balanced["chance"] < 1:
        return balanced, balanced["chance"]
    return over_majority, 0


def _against_baseline(figures: AuditFigures) -> int:
    """1 if the predictor beats the baseline, −1 if it is worse, and 0 if the rows cannot tell."""
    return sign(*_lead(figures))


def _useful_bounds(figures: AuditFigures) -> list[BoundResult]:
    """The bounds that some rows meet, less any that the commonest label might meet as well."""
    selective = figures["chosen"]["selective"]
    met = [bound for bound in selective["at"] if bound["share"]] if selective else []
    return met if _against_baseline(figures) > 0 else [one for one in met if not one["trivial"]]


def _baseline(figures: AuditFigures) -> Answer:
    chosen = figures["chosen"]
    if chosen["accuracy"] is None:
        return "Without labels, the model cannot be judged.", "Label some of the rows."
    accuracy = written_share(chosen["accuracy"], chosen["interval"])
    rows = f"On {chosen['tested_on']:,} test rows"
    evidence = (
        f"{rows} its accuracy is {accuracy}, and always giving the commonest label scores "
        f"{chosen['majority']:.0%}."
    )
    lead, level = _lead(figures)
    if level:
        evidence = (
            f"The labels are uneven. {rows} its balanced accuracy is {written(lead)}, where always "
            f"giving the commonest label has {level:.0%}. Its plain accuracy is {accuracy}, where "
            f"that baseline has {chosen['majority']:.0%}."
        )
    if (chosen["unanswered"] or 0) >= _NOTABLE:
        evidence += f" The {chosen['unanswered']:.0%} that it gives no answer to count as wrong."
    relation = {1: "beats", -1: "is worse than", 0: "does not clearly beat"}[sign(lead, level)]
    measure = " in balanced accuracy" if level else ""
    return f"The {_NOUNS[chosen['kind']]} {relation} the majority baseline{measure}.", evidence


def _predictor(figures: AuditFigures) -> Answer:
    chosen = figures["chosen"]
    shipped, detail = _described(chosen)
    if against := warning(figures):
        rarest = min(zip(figures["label_counts"], figures["labels"], strict=True))[1]
        scarce = f", above all of “{rarest}”" if figures["uneven"] else ""
        return against, (
            f"Try another model, template or label names, or more labelled rows{scarce}. "
            f"predictor.json holds {shipped}, {detail}."
        )
    if not chosen["chosen_on"]:
        return f"No prompt was chosen: predictor.json holds the first, {detail}.", (
            f"Choosing one and testing it needs {chosen['rows_needed']} labelled items with few "
            f"copies, and the items have {figures['labelled']} labelled texts."
        )
    caveat = "" if _against_baseline(figures) > 0 else ", but only with --max-error"
    rivals = ", a trained rival and their blend" if figures["rivals"] else ""
    if len(figures["rivals"]) > 2:
        rivals = ", two trained rivals and a blend"
    evidence = (
        f"The audit compared {chosen['candidates']} variants of the prompt{rivals} by "
        f"{chosen['chosen_by']} on {chosen['chosen_on']:,} other rows."
    )
    if chosen["over_first"]:
        evidence += (
            " On the test rows its gain over the first prompt tried is "
            f"{points(chosen['over_first'])} points."
        )
    return f"Use {shipped} in predictor.json, {detail}{caveat}.", evidence


def _described(chosen: ChosenSummary) -> tuple[str, str]:
    """What is shipped, and a phrase that says more of it."""
    if chosen["kind"] == "rival":
        return "the trained rival", f"on {chosen['name']}, which needs no language model"
    shots = chosen["shots"]
    examples = {0: "no examples", 1: "1 example"}.get(shots, f"{shots} examples")
    if chosen["kind"] == "blend":
        return "the blend", f"of a trained rival and a prompt with {examples}"
    bias = ", and its bias divided out" if chosen["calibrated"] else ""
    return "the prompt", f"with {examples}{bias}"


def _share(figures: AuditFigures) -> Answer:
    """The advice is for the bound that was named beforehand, since the promise is for no other."""
    chosen = figures["chosen"]
    selective = chosen["selective"]
    if not selective:
        return "No share can be shown to be safe.", "That needs labelled rows."
    named = next(bound for bound in selective["at"] if bound["max_error"] == selective["named"])
    useful = _useful_bounds(figures)
    if named in useful:
        return _automated(named, selective, figures)
    if named["share"]:
        return "No share should be automated.", (
            "Its error is low only because one label is so common. Always giving that label is "
            f"wrong on {1 - (chosen['majority'] or 0):.0%} of the test rows."
        )
    error = percent(named["max_error"])
    evidence = (
        f"That takes at least {named['rows_needed']} answered test rows, with different texts and "
        "none wrong, and more with a few wrong."
    )
    if named["max_error"] < selective["lowest_supported"] < 1:
        evidence += (
            f" The lowest bound that would have passed is {selective['lowest_supported']:.1%}."
        )
    return f"No share is shown to have an error under {error}.", evidence


def _automated(named: BoundResult, selective: SelectiveResult, figures: AuditFigures) -> Answer:
    assert named["share"]
    error = named["max_error"]
    rows = "other labelled" if figures["chosen"]["chosen_on"] else "test"
    share = from_stored(named["share"]).value
    verdict = f"About {share:.0%} of the rows can be automated with an error under {percent(error)}"
    evidence = (
        f"Run iclscope predict with --max-error {error}. It answers {written(named['share'])} of "
        f"the {rows} rows, and the bound holds with {selective['confidence']:.0%} "
        f"confidence for all its answers together. {_per_class(named)}"
    )
    if named["trivial"]:
        evidence += " Always giving the commonest label might keep this bound too."
    noun = _NOUNS[figures["chosen"]["kind"]]
    gaps = []
    if missed := figures["chosen"]["missed"]:
        gaps.append(f"the {noun} misses most rows of {quoted(missed)}")
    if doubtful := _doubtful(figures):
        gaps.append(f"too few test rows show whether it finds {quoted(doubtful)}")
    return f"{verdict}, but {', and '.join(gaps)}." if gaps else f"{verdict}.", evidence


def _per_class(bound: BoundResult) -> str:
    """What --per-class would do, which is no cure for a missed label."""
    if not bound["per_class_share"]:
        return "With --per-class, no row is answered."
    answered = f"With --per-class, {written(bound['per_class_share'])} are answered"
    if bound["never_given"]:
        answered += f", and none as {quoted(bound['never_given'], 'or')}"
    return f"{answered}. That bounds each label's wrong answers, and not its misses."


def _worth(figures: AuditFigures) -> Answer | None:
    worth = figures["worth"]
    if not worth:
        return None
    rival = next(one for one in figures["rivals"] if one["name"] == worth["rival"])
    entrant = "the blend" if worth["name"] == "blend" else "the best prompt"
    evidence = (
        f"In {worth['measure']} on the test rows, {entrant} scores {worth['score']:.0%}. Logistic "
        f"regression on {rival['name']}, trained on {rival['curve'][-1]['labels']:,} labels, "
        f"scores {worth['rival_score']:.0%}. The gain is {points(worth['gain'])} points."
    )
    chosen = figures["chosen"]
    subject = "learning in context" if chosen["shots"] else "the language model, with no examples,"
    if worth["verdict"] == "holds":
        if chosen["kind"] == "rival":
            evidence += f" To ship that in place of the rival, add --ship {worth['name']}."
        return f"Against a trained rival, {subject} is worth its cost here.", evidence
    if worth["verdict"] == "does not hold":
        if chosen["kind"] != "rival" and chosen["chosen_on"]:
            evidence += " To ship the rival, add --ship rival."
        return f"Against a trained rival, {subject} is not worth its cost here.", evidence
    more = "of the rarest label " if worth["measure"] != "accuracy" else ""
    evidence += f" Four times the test rows {more}would halve that interval."
    return f"This audit cannot tell whether {subject} is worth its cost.", evidence


def _classes(figures: AuditFigures) -> Answer | None:
    classes = figures["classes"]
    if not classes:
        return None
    verdict = "It finds most rows of every label."
    warned = figures["chosen"]["missed"] or _doubtful(figures)
    if figures["chosen"]["missed"]:
        finds_some = any(one["recall"] for one in classes if one["label"] in warned)
        verdict = f"It misses {'most' if finds_some else 'all'} test rows of {quoted(warned)}."
    elif warned:
        verdict = f"Too few test rows show whether it finds most rows of {quoted(warned)}."
    shown = [one for one in classes if one["label"] in warned] or classes
    worst = min(shown, key=lambda one: one["recall"] or 0)
    if not worst["rows"]:
        return verdict, f"No test row has the label “{worst['label']}”."
    found = round((worst["recall"] or 0) * worst["rows"])
    return verdict, (
        f"It finds {found:,} of the {worst['rows']:,} test rows of “{worst['label']}”, a recall of "
        f"{written_share(worst['recall'], worst['recall_interval'])}."
    )


def _doubtful(figures: AuditFigures) -> list[str]:
    """The labels that are not missed on the test rows, but not shown to be mostly found either."""
    missed = figures["chosen"]["missed"] or []
    return [
        one["label"]
        for one in figures["classes"]
        if one["label"] not in missed and (one["recall_interval"] or [0])[0] <= 0.5
    ]
