"""Fitting an audit's prompts to what the model will take: its window, and a server's filter."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import product, starmap

from iclscope.auditing.data import Item
from iclscope.auditing.design import PromptDesign, empty_inputs
from iclscope.errors import UserError
from iclscope.llm.interface import MISSES, TOO_LONG, LanguageModel, Request
from iclscope.llm.templates import Fields, Prompter


def usable_examples(
    pool: Sequence[Item],
    draw: Callable[[Sequence[Item]], PromptDesign],
    prompter: Prompter,
    model: LanguageModel,
) -> list[Item]:
    """Return the pool, less each example that would spoil every prompt that it is drawn into.

    A server is asked about single examples only if it turns down a prompt that holds them.
    """

    is_served = model.describe()["server"] is not None

    def objection(request: Request) -> str | None:
        if not is_served:
            return TOO_LONG if model.overflow(request) else None
        reason = model.score([request]).unscored[0]
        return None if reason in MISSES else reason  # A reply with no label is no fault of theirs.

    def alone(fields: Fields) -> Request:
        return prompter.request([], fields)

    usable = list(pool)
    empty = empty_inputs(prompter.template.fields)[0]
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
    draw: Callable[[int], PromptDesign],
    shots: int,
    items: Sequence[Item],
    prompter: Prompter,
    model: LanguageModel,
) -> tuple[PromptDesign, str | None]:
    """Return the design with the most examples that fit, up to `shots`, and why if it is fewer.

    An item that passes the window even with no example has no say, and will be left unanswered.
    """
    item = _longest_that_fits(items, prompter, model)
    inputs = [item.fields, *empty_inputs(item.fields)]

    def overflow(count: int) -> str | None:
        requests = starmap(prompter.request, product(draw(count).prompts(), inputs))
        return model.overflow(max(requests, key=model.size))

    window = overflow(shots)
    if not window:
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
    window = model.overflow(bare(by_size[-1]))
    if not window:
        return by_size[-1]
    fitting = bisect_left(by_size, True, key=lambda item: bool(model.overflow(bare(item))))
    if not fitting:
        raise UserError(
            f"Every row makes a prompt that passes {window} with no example. "
            "Shorten the texts or the instruction, or use a model with a longer window."
        )
    return by_size[fitting - 1]
