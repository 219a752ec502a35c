"""A mixture's JSON file, in GINC's form or the general one. `docs/reference/files.md` has both."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, TypeVar, cast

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
_NOTES = ("format_version", "name", "description", "comment")  # Keys that any object may have.

Matrix = list[list[float]]
Record = TypeVar("Record")


class GincConcept(TypedDict):
    """A concept in GINC's form, whose states pair an entity with a property."""

    weight: NotRequired[float]
    start: list[float]
    entity_transition: Matrix
    property_transition: Matrix


class GeneralConcept(TypedDict):
    """A concept as any hidden Markov model. Without an `emission` it has the file's."""

    weight: NotRequired[float]
    start: list[float]
    transition: Matrix
    emission: NotRequired[Matrix]


class ConceptFile(TypedDict):
    """A mixture's file. It is in GINC's form if it has a `memory`.

    `_entries` checks the keys of these records, and each value is checked as it is converted, so
    that a message can name the very entry at fault.
    """

    format_version: NotRequired[int]
    vocabulary: list[str]
    memory: NotRequired[list[list[str | int]]]
    emission: NotRequired[Matrix]
    delimiter: NotRequired[str | None]
    prompt_start: NotRequired[list[float] | Matrix | None]
    concepts: list[GincConcept | GeneralConcept]


def read_mixture(path: str | Path, encoding: str | None = None) -> Mixture:
    """Read a mixture of hidden Markov models from a JSON file, and check it.

    A fault in the file raises a `ValueError` that names the entry at fault.

    Args:
        path: A file in GINC's form or the general one, such as the `concepts.json` that
            `iclscope export` writes.
        encoding: The file's encoding, such as "cp1252". By default it is detected.

    Returns:
        The mixture, from which `Filter` makes the exact Bayesian predictor.
    """
    tree = read_json(Path(path), _MAX_BYTES, encoding)
    try:
        return _parse(tree)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def mixture_json(mixture: Mixture) -> str:
    """The text of a file that `read_mixture` reads back as the same mixture."""
    file: ConceptFile = {
        "format_version": FORMAT_VERSION,
        "vocabulary": list(mixture.vocabulary),
        "prompt_start": mixture.prompt_starts.tolist(),
        "concepts": [_concept_record(mixture, index) for index in range(mixture.concepts)],
    }
    if mixture.memory is not None:
        file["memory"] = mixture.memory.tolist()
    if mixture.delimiter is not None:
        file["delimiter"] = mixture.vocabulary[mixture.delimiter]
    in_order = {key: file.get(key) for key in ConceptFile.__annotations__ if key in file}
    return json.dumps(in_order) + "\n"


def _concept_record(mixture: Mixture, index: int) -> GincConcept | GeneralConcept:
    def own(values: Tensor) -> Any:
        """This concept's values, of which the mixture may hold one copy for all concepts."""
        return values[index % len(values)].tolist()

    if mixture.memory is None:
        return GeneralConcept(
            weight=own(mixture.prior),
            start=own(mixture.start),
            transition=own(mixture.transition),
            emission=own(mixture.emission),
        )
    entity_transition, property_transition = mixture.factors
    return GincConcept(
        weight=own(mixture.prior),
        start=own(mixture.start),
        entity_transition=own(entity_transition),
        property_transition=own(property_transition),
    )


def _parse(tree: object) -> Mixture:
    file = _entries(tree, "the file", ConceptFile)
    if str(file.get("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise UserError(
            f"its format_version is {file['format_version']}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade iclscope to open it."
        )
    vocabulary = _vocabulary(file["vocabulary"])
    if not isinstance(file["concepts"], list) or not file["concepts"]:
        raise UserError("`concepts` is not a list of concepts. Give at least one, inside [ ].")
    build = _ginc_form if "memory" in file else _general_form
    mixture = build(file, vocabulary)
    if mixture.delimiter is not None and not mixture.delimiter_states.any():
        raise UserError(
            f"no state emits the delimiter {vocabulary[mixture.delimiter]!r}. Give it a state, or "
            "set `delimiter` to another token or to null."
        )
    starts = mixture.prompt_starts
    given = file.get("prompt_start")
    if given is not None:
        are_several = isinstance(given, list) and given and isinstance(given[0], list)
        shape = (len(given), mixture.states) if are_several else (mixture.states,)
        starts = _distributions(given, "prompt_start", shape).view(-1, mixture.states)
    return replace(mixture, prior=_prior(file["concepts"]), prompt_starts=starts)


def _ginc_form(file: ConceptFile, vocabulary: tuple[str, ...]) -> Mixture:
    concepts = _concepts(file, GincConcept)
    delimiter = _delimiter(file, vocabulary)
    rows = file["memory"]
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
    start = _stack(concepts, "start", (entities * properties,))
    entity_transition = _stack(concepts, "entity_transition", (entities, entities))
    property_transition = _stack(concepts, "property_transition", (properties, properties))
    return factorial(vocabulary, memory, start, entity_transition, property_transition, delimiter)


def _general_form(file: ConceptFile, vocabulary: tuple[str, ...]) -> Mixture:
    """A mixture whose concepts all have as many states as the largest.

    A smaller one has its last state cloned to fill the gap. The clones share that state's
    probability, so the concept's documents are unchanged.
    """
    concepts = _concepts(file, GeneralConcept)
    delimiter = _delimiter(file, vocabulary)
    sizes = [_length(c["start"], f"concepts[{i}].start") for i, c in enumerate(concepts)]
    states = max(sizes)
    tokens = len(vocabulary)
    _check_size(len(concepts), states, tokens * len(concepts))
    parts = []
    for index, (concept, size) in enumerate(zip(concepts, sizes, strict=True)):
        name = f"concepts[{index}]"
        if "emission" in concept:
            emission = _distributions(concept["emission"], f"{name}.emission", (size, tokens))
        elif "emission" in file:
            emission = _distributions(file["emission"], "emission", (size, tokens))
        else:
            raise UserError(
                f"{name} has no `emission`. Give it one, or give the file a shared `emission`."
            )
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


def _concepts(file: ConceptFile, kind: type[Record]) -> list[Record]:
    return [_entries(tree, f"concepts[{i}]", kind) for i, tree in enumerate(file["concepts"])]


def _entries(tree: object, name: str, kind: type[Record]) -> Record:
    """`tree`, once it is seen to be an object with the keys of the TypedDict `kind`."""
    keys = tuple(key for key in kind.__annotations__ if key not in _NOTES)
    needed = [key for key in keys if key in getattr(kind, "__required_keys__", ())]
    listed = ", ".join(f"`{key}`" for key in needed)
    if not isinstance(tree, dict):
        raise UserError(f"{name} is not a JSON object. Write one, inside {{ }}, with {listed}.")
    for key in tree:
        if key not in keys + _NOTES:
            raise UserError(f"{name} has the unknown key {_shown(key)}. {suggestion(key, keys)}")
    for key in needed:
        if key not in tree:
            raise UserError(f"{name} has no `{key}`. It needs {listed}.")
    return cast(Record, tree)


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


def _delimiter(file: ConceptFile, vocabulary: tuple[str, ...]) -> int | None:
    word = file.get("delimiter", "/" if "/" in vocabulary else None)
    if word is not None and str(word) not in vocabulary:
        raise UserError(
            f"the delimiter {_shown(word)} is not in the vocabulary. Name a token of it."
        )
    return None if word is None else vocabulary.index(str(word))


def _prior(concepts: Sequence[GincConcept | GeneralConcept]) -> Float[Tensor, " concepts"]:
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


def _stack(
    concepts: list[GincConcept],
    key: Literal["start", "entity_transition", "property_transition"],
    shape: tuple[int, ...],
) -> Tensor:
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
    if len(shape) > 1:
        for index, row in enumerate(value):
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
