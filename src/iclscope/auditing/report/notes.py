"""What a reader of an audit should know besides: limits of the model, the rows and the prompts."""

from collections import Counter

from iclscope.auditing.answers import LOW_MASS, TOO_CLOSE, Answers
from iclscope.auditing.data import listed
from iclscope.auditing.design import PromptDesign
from iclscope.auditing.measuring import Experiment, ReplySummary, ServerSummary
from iclscope.auditing.report.words import written
from iclscope.auditing.split import Split
from iclscope.auditing.summary import AuditFigures

_ROUNDING = 1e-3  # Nats.


def cautions(figures: AuditFigures) -> list[str]:
    """Return notes on the labels, and on what the model or its server did not give."""
    notes = []
    server = figures["server"]
    counts = zip(figures["labels"], figures["label_counts"], strict=True)
    absent = [repr(label) for label, count in counts if not count]
    if figures["labelled"] and absent:
        notes.append(
            f"No item has the label {listed(absent)}, so no figure says how well it is found."
        )
    if figures["laplace_inputs"] is None and not figures["quick"]:
        reason = "the logits are not those of one linear output layer"
        if server:
            reason = "it needs the model's weights, which a server does not give"
        notes.append(f"There is no Laplace EU: {reason}.")
    if server:
        notes += _server_notes(server, figures["chat"])
    if figures["label_mass"] < LOW_MASS:
        notes.append(
            f"All the labels together have a probability of {figures['label_mass']:.1%}, "
            "so the model would rather write something else. Try another template or other names."
        )
    if all(label.lstrip("-").isdigit() for label in figures["labels"]):
        notes.append(
            "The labels are numbers, whose meaning only the examples can give. "
            "Try words, with --label-names."
        )
    return notes


def row_notes(experiment: Experiment, answers: Answers) -> list[str]:
    """Return notes on copies, on the items with none of these answers, and on the examples."""
    return [
        *_copy_notes(experiment.split),
        *_unanswered_notes(answers),
        *_design_notes(experiment.design, list(experiment.prompter.labels)),
    ]


def _server_notes(server: ServerSummary, chat: bool) -> list[str]:
    notes = []
    if not chat:
        notes.append("The prompts were sent as plain text. For a model tuned to chat, add --chat.")
    if server["replies"]:
        notes += _reply_notes(server["replies"])
    if server["bounded"]:
        notes.append(
            f"In {_rare(server['bounded'])} of the replies the server left some label's score "
            "open, and it was given the most that it could have. That could have changed the "
            f"answer in {_rare(server['undecided'])}, by which accuracies may be off. Log-losses "
            "and probabilities rest on those bounds."
        )
    if (server["noise"] or 0) > _ROUNDING:
        notes.append(
            f"Repeats of one request differ by {server['noise']:.3f} nats, and in "
            f"{written(server['changed_by_repeat'])} of their answers."
        )
    return notes


def _reply_notes(replies: ReplySummary) -> list[str]:
    notes = [f"Probabilities are the shares of {replies['count']} sampled replies to each prompt."]
    if misses := [f"{_rare(share)} {kind}" for kind, share in replies["misses"].items() if share]:
        notes.append(
            f"Replies that gave no single label: {', '.join(misses)}. Where prompts are compared, "
            "a row with only such replies counts as an even guess."
        )
    if replies["count"] > 1 and not replies["varied"]:
        notes.append(
            "The replies to a prompt never varied, so they tell no row to be safer than another. "
            "--replies 1 gives the same for less."
        )
    return notes


def _rare(share: float) -> str:
    if not share:
        return "none"
    return "under 0.1%" if share < 0.001 else f"{share:.1%}"


def _copy_notes(split: Split) -> list[str]:
    notes = []
    texts = len(split.distinct)
    if texts < len(split.items):
        notes.append(
            f"The {len(split.items):,} items hold {texts:,} different texts. Accuracies count "
            "every row, and their intervals and the error bounds also hold with each text counted "
            "once. Prompts are compared with each text counted once."
        )
    pairs = {(item.key, item.label) for item in split.items if item.label is not None}
    label_counts = Counter(key for key, _ in pairs)
    if disputed := [key for key, count in label_counts.items() if count > 1]:
        notes.append(f"Texts whose copies have different labels: {len(disputed):,}.")
    return notes


def _unanswered_notes(answers: Answers) -> list[str]:
    notes = []
    reasons = Counter(filter(None, answers.unanswered))
    too_close = reasons.pop(TOO_CLOSE, 0)
    if reasons:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common(5))
        notes.append(
            f"Items with no answer: {counts}. They count as wrong in an accuracy, and are left out "
            "of the bounds and of the comparisons between prompts."
        )
    if too_close:
        notes.append(
            f"Items whose replies are too close to call: {too_close:,}. Their guesses count in an "
            "accuracy, but predict leaves such rows unanswered. More --replies would settle more."
        )
    return notes


def _design_notes(design: PromptDesign, labels: list[str]) -> list[str]:
    if design.shots == 0:
        return []
    notes = []
    if len(design.grid) == 1:
        notes.append("One set of examples was tried, so the intervals hold for that set alone.")
    shown = [tuple(fields.values()) for orders in design.grid for fields, _ in orders[0]]
    if len(set(shown)) < len(shown):
        notes.append(
            f"The {len(design.grid)} sets share some examples, since those set aside for them "
            "are too few of some label. New ones would vary the results a little more than the "
            "intervals say."
        )
    present = {label for _, label in design.grid[0][0]}
    if absent := [repr(name) for index, name in enumerate(labels) if index not in present]:
        notes.append(f"The first prompt has no example of {listed(absent)}.")
    return notes
