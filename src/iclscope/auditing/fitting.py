"""Fitting an audit's prompts to what the model will take: its window, and a server's filter."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from iclscope.auditing.data import Item
from iclscope.auditing.design import Design
from iclscope.auditing.measuring import empty_inputs
from iclscope.errors import UserError
from iclscope.llm.interface import TOO_LONG, LanguageModel, Request
from iclscope.llm.served import ServedModel
from iclscope.llm.templates import Fields, Prompter


def usable_examples(
    pool: Sequence[Item],
    draw: Callable[[Sequence[Item]], Design],
    prompter: Prompter,
    model: LanguageModel,
) -> list[Item]:
    """The pool, less each example that would spoil every prompt that it is drawn into.

    A server is asked about single examples only if it turns down a prompt that holds them.
    """

    def objection(request: Request) -> str | None:
        if isinstance(model, ServedModel):
            return model.score([request]).unscored[0]
        return model.overflow(request) and TOO_LONG

    def alone(fields: Fields) -> Request:
        return prompter.request([], fields)

    usable, empty = list(pool), empty_inputs(prompter.template.fields)[0]
    while True:
        suspects: list[Fields] = []
        for first, *_ in draw(usable).grid:
            shown = [fields for fields, _ in first]
            reason = objection(prompter.request(first, empty)) if shown else None
            if reason == TOO_LONG:
                suspects.append(max(shown, key=lambda fields: model.size(alone(fields))))
            elif reason:
                suspects += shown
        spoilt = [fields for fields in suspects if objection(alone(fields))]
        if not spoilt:
            return usable
        usable = [item for item in usable if item.fields not in spoilt]


def fit_to_window(
    draw: Callable[[int], Design],
    shots: int,
    items: Sequence[Item],
    prompter: Prompter,
    model: LanguageModel,
) -> tuple[Design, str | None]:
    """The design with the most examples that fit, up to `shots`, and why if that is fewer.

    An item that passes the window even with no example has no say, and will be left unanswered.
    """
    item = _longest_that_fits(items, prompter, model)
    inputs = [item.fields, *empty_inputs(item.fields)]

    def overflow(count: int) -> str | None:
        requests = (prompter.request(p, fields) for p in draw(count).prompts() for fields in inputs)
        return model.overflow(max(requests, key=model.size))

    if not (window := overflow(shots)):
        return draw(shots), None
    fitting = max(0, bisect_left(range(shots), True, key=lambda n: bool(overflow(n))) - 1)
    return draw(fitting), (
        f"With {shots:,} examples, the prompt for the longest item (row {item.row}) passes "
        f"{window}, which holds {fitting:,}."
    )


def _longest_that_fits(items: Sequence[Item], prompter: Prompter, model: LanguageModel) -> Item:
    def bare(item: Item) -> Request:
        return prompter.request([], item.fields)

    by_size = sorted(items, key=lambda item: model.size(bare(item)))
    if not (window := model.overflow(bare(by_size[-1]))):
        return by_size[-1]
    fitting = bisect_left(by_size, True, key=lambda item: bool(model.overflow(bare(item))))
    if not fitting:
        raise UserError(
            f"Every row makes a prompt that passes {window} with no example. "
            "Shorten the texts or the instruction, or use a model with a longer window."
        )
    return by_size[fitting - 1]
