"""A mixture's JSON file, in GINC's form or the general one. `docs/reference/files.md` has both."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from iclscope.errors import UserError, suggestion
from iclscope.files.json_file import read_json
from iclscope.tasks.hmm.config import MAX_STATES, MAX_TRANSITIONS
from iclscope.tasks.hmm.ginc import factorial
from iclscope.tasks.hmm.mixture import Mixture

FORMAT_VERSION = 1
_MAX_BYTES = 2**26
_SLACK = 1e-4  # Rounded decimals may miss a sum of one by this much. Such rows are rescaled.
_KEYS = ("vocabulary", "concepts", "memory", "emission", "delimiter", "prompt_start")
_NOTES = ("format_version", "name", "description", "comment")
_GINC = ("start", "weight", "entity_transition", "property_transition")
_GENERAL = ("start", "weight", "transition", "emission")


def read_mixture(path: str | Path, encoding: str | None = None) -> Mixture:
    """Read and check a mixture. Every message names the entry at fault."""
    tree = read_json(Path(path), _MAX_BYTES, encoding)
    try:
        return _parse(tree)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def mixture_json(mixture: Mixture) -> str:
    """The text of a file that `read_mixture` reads back as the same mixture."""
    count, memory = mixture.concepts, mixture.memory
    tree: dict[str, Any] = {"format_version": FORMAT_VERSION, "vocabulary": mixture.vocabulary}
    own = {"weight": mixture.prior, "start": mixture.start}
    if memory is None:
        own |= {"transition": mixture.transition, "emission": mixture.emission}
    else:
        tree["memory"] = memory.tolist()
        own |= dict(zip(_GINC[2:], mixture.factors, strict=True))
    if mixture.delimiter is not None:
        tree["delimiter"] = mixture.vocabulary[mixture.delimiter]
    tree["prompt_start"] = mixture.prompt_starts.tolist()
    tree["concepts"] = [
        {key: value[index % len(value)].tolist() for key, value in own.items()}
        for index in range(count)
    ]
    return json.dumps(tree) + "\n"


def _parse(tree: Any) -> Mixture:
    top = _entries(tree, "the file", _KEYS, ("vocabulary", "concepts"))
    if str(top.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise UserError(
            f"its format_version is {top['format_version']}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade iclscope to open it."
        )
    vocabulary = _vocabulary(top["vocabulary"])
    if not isinstance(top["concepts"], list) or not top["concepts"]:
        raise UserError("`concepts` is not a list of concepts. Give at least one, inside [ ].")
    keys, needed = (_GINC, _GINC[2:]) if "memory" in top else (_GENERAL, ("transition",))
    concepts = [
        _entries(concept, f"concepts[{index}]", keys, ("start", *needed))
        for index, concept in enumerate(top["concepts"])
    ]
    delimiter = _delimiter(top, vocabulary)
    build = _ginc_form if "memory" in top else _general_form
    mixture = build(top, concepts, vocabulary, delimiter)
    if delimiter is not None and not mixture.delimiter_states.any():
        raise UserError(
            f"no state emits the delimiter {vocabulary[delimiter]!r}. Give it a state, or set "
            "`delimiter` to another token or to null."
        )
    starts = mixture.prompt_starts
    if (given := top.get("prompt_start")) is not None:
        nested = isinstance(given, list) and given and isinstance(given[0], list)
        shape = (len(given), mixture.states) if nested else (mixture.states,)
        starts = _distributions(given, "prompt_start", shape).view(-1, mixture.states)
    return replace(mixture, prior=_prior(concepts), prompt_starts=starts)


def _ginc_form(
    top: dict[str, Any],
    concepts: list[dict[str, Any]],
    vocabulary: tuple[str, ...],
    delimiter: int | None,
) -> Mixture:
    rows = top["memory"]
    entities = _length(rows, "memory")
    properties = _length(rows[0], "memory[0]")
    _check_size(len(concepts), entities * properties, len(vocabulary))
    _check_shape(rows, "memory", (entities, properties))
    positions = {token: index for index, token in enumerate(vocabulary)}
    memory = torch.empty(entities, properties, dtype=torch.long)
    for e, row in enumerate(rows):
        for p, cell in enumerate(row):
            index: Any = positions.get(cell) if isinstance(cell, str) else cell
            if isinstance(index, bool) or index not in range(len(vocabulary)):
                raise UserError(
                    f"memory[{e}][{p}] is {_shown(cell)}, which is not in the vocabulary. Give a "
                    f"token, or its position from 0 to {len(vocabulary) - 1}."
                )
            memory[e, p] = index
    start, entity, moves = (
        _stack(concepts, "start", (entities * properties,)),
        _stack(concepts, "entity_transition", (entities, entities)),
        _stack(concepts, "property_transition", (properties, properties)),
    )
    return factorial(vocabulary, memory, start, entity, moves, delimiter)


def _general_form(
    top: dict[str, Any],
    concepts: list[dict[str, Any]],
    vocabulary: tuple[str, ...],
    delimiter: int | None,
) -> Mixture:
    """A concept with fewer states than the largest has its last state cloned to fill the gap.
    The clones share that state's probability, so the concept's documents are unchanged."""
    sizes = [_length(c["start"], f"concepts[{i}].start") for i, c in enumerate(concepts)]
    states, tokens = max(sizes), len(vocabulary)
    _check_size(len(concepts), states, tokens * len(concepts))
    parts = []
    for index, (concept, size) in enumerate(zip(concepts, sizes, strict=True)):
        name = f"concepts[{index}]"
        if "emission" not in concept | top:
            raise UserError(
                f"{name} has no `emission`. Give it one, or give the file a shared `emission`."
            )
        emits = (concept, f"{name}.") if "emission" in concept else (top, "")
        emission = _distributions(emits[0]["emission"], f"{emits[1]}emission", (size, tokens))
        start = _distributions(concept["start"], f"{name}.start", (size,))
        moves = _distributions(concept["transition"], f"{name}.transition", (size, size))
        clone = torch.arange(states).clamp(max=size - 1)
        shares = clone.bincount()[clone]
        parts.append((start[clone] / shares, moves[clone][:, clone] / shares, emission[clone]))
    start, moves, emission = map(torch.stack, zip(*parts, strict=True))
    if (emission == emission[0]).all():
        emission = emission[:1]
    mixture = Mixture(vocabulary, _prior(concepts), start, (moves,), emission, start[:1], delimiter)
    ordinary = (~mixture.delimiter_states | mixture.delimiter_states.all()).double()
    return replace(mixture, prompt_starts=(ordinary / ordinary.sum())[None])


def _entries(
    tree: Any, name: str, keys: tuple[str, ...], needed: tuple[str, ...]
) -> dict[str, Any]:
    listed = ", ".join(f"`{key}`" for key in needed)
    if not isinstance(tree, dict):
        raise UserError(f"{name} is not a JSON object. Write one, inside {{ }}, with {listed}.")
    for key in tree:
        if key not in keys + _NOTES:
            raise UserError(f"{name} has the unknown key {_shown(key)}. {suggestion(key, keys)}")
    for key in needed:
        if key not in tree:
            raise UserError(f"{name} has no `{key}`. It needs {listed}.")
    return tree


def _vocabulary(words: Any) -> tuple[str, ...]:
    seen: dict[str, int] = {}
    for index in range(_length(words, "vocabulary")):
        word = str(words[index]) if type(words[index]) is int else words[index]
        if not isinstance(word, str) or word.split() != [word]:
            raise UserError(
                f"vocabulary[{index}] is {_shown(word)}. Documents separate tokens by spaces, so "
                "make each one a text with no space in it."
            )
        if seen.setdefault(word, index) != index:
            raise UserError(
                f"vocabulary[{index}] repeats {_shown(word)} from vocabulary[{seen[word]}]. "
                "List each token once."
            )
    return tuple(seen)


def _delimiter(top: dict[str, Any], vocabulary: tuple[str, ...]) -> int | None:
    word = top.get("delimiter", "/" if "/" in vocabulary else None)
    if word is not None and str(word) not in vocabulary:
        raise UserError(
            f"the delimiter {_shown(word)} is not in the vocabulary. Name a token of it."
        )
    return None if word is None else vocabulary.index(str(word))


def _prior(concepts: list[dict[str, Any]]) -> Float[Tensor, " concepts"]:
    weighed = ["weight" in concept for concept in concepts]
    if any(weighed) and not all(weighed):
        raise UserError(
            f"concepts[{weighed.index(False)}] has no `weight`, though others do. Give every "
            "concept one, or none."
        )
    weights = torch.tensor(
        [_number(c.get("weight", 1), f"concepts[{i}].weight") for i, c in enumerate(concepts)],
        dtype=torch.float64,
    )
    if not weights.any():
        raise UserError("every concept has a `weight` of zero. Make at least one positive.")
    return weights / weights.max() / (weights / weights.max()).sum()


def _stack(concepts: list[dict[str, Any]], key: str, shape: tuple[int, ...]) -> Tensor:
    named = enumerate(concepts)
    return torch.stack([_distributions(c[key], f"concepts[{i}].{key}", shape) for i, c in named])


def _distributions(value: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    """A distribution, or a matrix with one on each row."""
    _check_shape(value, name, shape)
    if len(shape) > 1:
        return torch.stack(
            [_distributions(row, f"{name}[{i}]", shape[1:]) for i, row in enumerate(value)]
        )
    row = torch.tensor([_number(x, name, i) for i, x in enumerate(value)], dtype=torch.float64)
    if abs(row.sum() - 1) > _SLACK:
        raise UserError(
            f"{name} sums to {row.sum():.6g}, not 1. Correct its entries, or divide them by their "
            "sum. In a matrix each row is a distribution, not each column."
        )
    return row / row.sum()


def _number(value: Any, name: str, index: int | None = None) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e300:
        place = name if index is None else f"{name}[{index}]"
        raise UserError(f"{place} is {_shown(value)}. Write a finite number that is at least 0.")
    return value


def _length(value: Any, name: str) -> int:
    if not isinstance(value, list) or not value:
        raise UserError(f"{name} is {_shown(value)}. Write a list, inside [ ], that is not empty.")
    return len(value)


def _check_shape(value: Any, name: str, shape: tuple[int, ...]) -> None:
    if _length(value, name) != shape[0]:
        kind = "rows" if len(shape) > 1 else "entries"
        raise UserError(
            f"{name} has {len(value):,} {kind}, where the rest of the file needs {shape[0]:,}. "
            "Give it one for each state, or in a row of `emission` one for each token."
        )
    for index, row in enumerate(value if len(shape) > 1 else ()):
        _check_shape(row, f"{name}[{index}]", shape[1:])


def _check_size(concepts: int, states: int, emissions: int) -> None:
    if states > MAX_STATES or max(concepts * states, emissions) * states > MAX_TRANSITIONS:
        raise UserError(
            f"{concepts:,} concepts of {states:,} states are past the limits of {MAX_STATES:,} "
            f"states and {MAX_TRANSITIONS:,} transitions or emissions. Use a smaller mixture."
        )


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}…"
