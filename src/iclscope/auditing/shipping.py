"""Writing down the winner of an audit as plain data."""

from typing import cast

import numpy as np

from iclscope.auditing import drift
from iclscope.auditing.answers import Answers
from iclscope.auditing.assessment import ChosenSummary
from iclscope.auditing.choice import Contest
from iclscope.auditing.data import Dataset, shuffled
from iclscope.auditing.features import LONGEST_TEXT, WORD, text_of
from iclscope.auditing.guarantee import CalibrationRecord
from iclscope.auditing.measuring import Experiment
from iclscope.auditing.predictor import (
    ModelCheck,
    PredictorRecord,
    PromptRecord,
    export_prompt,
)
from iclscope.auditing.rivals import FLOOR
from iclscope.auditing.split import Split
from iclscope.llm.sameness import stored_scores

_WITNESSES = 8  # Items whose scores are kept, beside those of the empty inputs.

_PROMPT = (
    'A list of parts is one text: join them, with your cell in place of each {{"column": NAME}}. '
    "{scoring} If the labels' probabilities sum to less than least_mass, the model has refused. "
    "Otherwise subtract bias, which gives the prompt's scores."
)
_RIVAL = (
    f"The rival reads a row's cells joined by line breaks, up to {LONGEST_TEXT} characters. "
    "Its scores are rival.weights times the features, plus rival.intercepts."
)
_NGRAMS = (
    f"The words are the matches of {WORD} in the case-folded text. The terms are each word, and "
    "each word after the one before it and a space, with nothing before the first. The pieces are "
    "the runs of 3, 4 or 5 characters in a word with a space on each side. The features are those "
    "of rival.ngrams.terms and then of rival.ngrams.pieces: its idf for each that the text has, or "
    "else 0, with each of the two groups scaled to length 1."
)
_ENCODER = (
    "The features are the mean over the tokens of the last layer of rival.encoder, scaled to "
    "length 1."
)
_BLEND = (
    "The prompt's keys are under blended_prompt. "
    f"Take the log-softmax of each one's scores, and raise it to at least {FLOOR:g}. The final "
    "scores are blend.prompt times the prompt's, plus blend.rival times the rival's, plus "
    "blend.offsets."
)
_ANSWER = (
    "The highest score gives the label, their softmax the probabilities, and one less the highest "
    "probability the risk. To keep to an error rate that you name beforehand, look it up in "
    "calibration.thresholds, and answer only where the risk is at most that. To pick a rate "
    "afterwards, take a threshold and its bound from calibration.levels."
)
_BLEND_OF_REPLIES = "A blend also answers where the sampled replies are too close to call."


def build_predictor(
    contest: Contest,
    experiment: Experiment,
    data: Dataset,
    chosen: ChosenSummary,
    calibration: CalibrationRecord,
    warning: str | None,
) -> PredictorRecord:
    """Return what `predictor.json` holds. `warning` is any advice not to use it."""
    winner = contest.winner
    record: PredictorRecord = {
        "how_to_use": "",
        "kind": winner.kind,
        "labels": data.labels,
        "accuracy": chosen["accuracy"],
        "interval": chosen["interval"],
        "warning": warning,
        "missed": chosen["missed"] or [],
        "columns": dict(data.columns),
        "label_column": data.label_column,
        "label_cells": data.label_cells,
        "calibration": calibration,
        "reference": _reference(contest, experiment.seed),
    }
    steps = []
    if winner.kind != "rival":
        prompt, scoring = _prompt_record(contest, experiment, data)
        steps.append(_PROMPT.format(scoring=scoring))
        if winner.kind == "blend":
            record["blended_prompt"] = prompt
        else:  # The prompt comes early in the file, where a person looks for it.
            record = cast(PredictorRecord, {"how_to_use": "", "kind": "", **prompt, **record})
    if winner.rival:
        record["rival"] = winner.rival.record()
        steps += [_RIVAL, _NGRAMS if "ngrams" in record["rival"] else _ENCODER]
    if winner.blend:
        record["blend"] = winner.blend
        steps.append(_BLEND)
    steps.append(_ANSWER)
    if winner.blend and contest.scores.counts is not None:
        steps.append(_BLEND_OF_REPLIES)
    record["how_to_use"] = " ".join(steps)
    return record


def _prompt_record(
    contest: Contest, experiment: Experiment, data: Dataset
) -> tuple[PromptRecord, str]:
    """The best prompt's keys, and in words how it is scored."""
    best = contest.best_prompt
    shots = best.scored.prompt
    prompter = experiment.prompter
    exported, scoring = export_prompt(experiment.model, prompter, shots, data.columns)
    record: PromptRecord = {
        "model": experiment.model.describe(),
        **exported,
        "bias": best.bias.tolist(),
        "least_mass": best.least_mass,
        "recipe": {
            "template": prompter.template.source,
            "instruction": prompter.instruction,
            "separator": prompter.separator,
            "chat": prompter.chat,
            "any_case": prompter.any_case,
            "examples": [
                {"fields": dict(fields), "label": data.labels[label]} for fields, label in shots
            ],
        },
        "check": _model_check(contest, experiment),
    }
    return record, scoring


def _model_check(contest: Contest, experiment: Experiment) -> ModelCheck:
    """The scores by which `predict` knows the model again."""
    scored = contest.best_prompt.scored
    scores = contest.scores
    witnesses = _witnesses(contest.prompt.answers, contest.split)
    rows = [*experiment.empties, *(contest.split.items[index].fields for index in witnesses)]
    inputs = [dict(fields) for fields in rows]
    if scores.counts is not None:  # The replies that picked the witnesses would flatter them.
        requests = list(experiment.requests([scored.prompt], inputs))
        return {"inputs": inputs, **stored_scores(experiment.model.score(requests, draw=1))}
    return {
        "inputs": inputs,
        "log_probs": scored.empty.log_probs.tolist() + scores.log_probs[witnesses].tolist(),
        "exact": scored.empty.exact.tolist() + scores.exact[witnesses].tolist(),
    }


def _witnesses(answers: Answers, split: Split) -> list[int]:
    """Items by which to know the model again, spread evenly over its guesses and their risks.

    Another model may well agree on the doubtful items, or on those of one label.
    """
    answered = [index for index in split.distinct.tolist() if answers.guesses[index] >= 0]
    answered.sort(key=lambda index: (answers.guesses[index], answers.risks[index]))
    places = np.linspace(0, len(answered) - 1, min(_WITNESSES, len(answered)))
    spread = [answered[round(place)] for place in places]
    surest = {answers.guesses[index]: index for index in reversed(answered)}
    return list(dict.fromkeys([*spread, *list(surest.values())[:_WITNESSES]]))


def _reference(contest: Contest, seed: int) -> drift.ReferenceRecord:
    split = contest.split
    samples = (split.test_rows, split.test_texts)
    if not len(split.test_rows):
        every = np.array(shuffled(range(len(split.items)), seed, "reference"), int)
        samples = (every, every[np.isin(every, split.distinct)])
    texts = [text_of(item.fields) for item in split.items]
    taught = [(text_of(item.fields), item.label or 0) for item in contest.rows.items]
    return drift.build_reference(contest.winner.answers, texts, samples, taught)
