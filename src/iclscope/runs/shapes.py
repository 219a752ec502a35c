"""The shape of a run folder's records, which tells an edited file from a fault of ours.

A shape is one of these. They admit every format that a release has written.
- A type, a union of types, a set of the allowed words, or a pattern.
- A list of the one shape that all items have, or a tuple of each item's type.
- A dict of shapes by key. A key that ends in "?" may be absent, and "*" stands for all other keys.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from iclscope.runs.formats import Row

_NUMBER = int | float
_METRIC = int | float | None
_COUNT = re.compile(r"[1-9][0-9]*")  # A stored config reads back as text.
_TEXTS = {"*": str}
_PHASE = {"untrained", "learning", "memorising", "generalising"}
_SCORES = ("accuracy", "loss", "aleatoric", "epistemic", "doubt", "sequence_loss")
_ROLLED = (
    *("examples", "horizon", "estimate", "exact", "exact_rollouts", "weights", "rank_correlation"),
    *("exact_rank_correlation", "weight_rank_correlation", "total_rank_correlation"),
)

SUMMARY = {
    "steps": int,
    "planned_steps": int,
    "seconds": _NUMBER,
    "phase": _PHASE,
    "events": dict.fromkeys(("eu_peak", "eu_collapse", "accuracy_90"), int | None) | {"*": set()},
    "final": {"*": {"step": int}},
    "best_step?": int | None,
}


def config_shape(last: Row, is_monitor: bool) -> dict[str, Any]:
    """For a run with this last reading. Only modular arithmetic has a subset `no_ratio`."""
    if is_monitor:
        return {"monitor": {"model": str, "head": object, "samples": _COUNT}}
    return {
        "seed": object,
        "task": {"p": _COUNT} if "prompts_no_ratio" in last else dict,
        "train": {"start_from?": str | None},
        "ensemble?": {"members": _COUNT},
        **{f"{section}?": {"samples?": _COUNT} for section in ("laplace", "ivon")},
    }


def rollouts_shape(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table with no rows gives a reason in place of its sizes."""
    sizes = {"prompts": int, "rollouts": int} if table["rows"] else {}
    return {"rows": [dict.fromkeys(_ROLLED, _METRIC)], **sizes}


def example_shape(example: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt is stored as its tokens, or else as pairs and a query."""
    pairs = {"hidden": int, "examples": [(str, str)], "query": str}
    return {"answers": _TEXTS, "truth": str, **({} if "tokens" in example else pairs)}


def setup_shape(finals: Mapping[str, Row], has_exact: bool) -> dict[str, Any]:
    """For a run with this last reading of each split. A `Monitor` has no exact predictors."""
    splits, exact = list(finals), {split: _exact_shape(last) for split, last in finals.items()}
    return {
        "task": {
            "splits": dict.fromkeys(splits, str) | {"*": set()},
            "seen": set(splits),
            "held_out": set(splits),
            **({"subsets": _TEXTS} if has_exact else {}),
            "references?": _TEXTS,
            "titles?": _TEXTS,
            "unit?": str,
        },
        "layout?": {"*": int},
        "likelihood?": {"categorical", "bernoulli", "gaussian"},
        "posterior": str,
        "weights": int,
        "references": exact if has_exact else dict,
        "departures": [{"key": str, "here": object, "paper": object}],
        "hardware": {"name": str, "precision": str, "threads": int},
        "versions": {"iclscope": str, "torch": str},
        "extended_from?": [int],
    }


def row_shape(last: Row) -> dict[str, Any]:
    """For a row of a split or a probe, which has each score that the last one has."""
    scores = {name: _NUMBER for name in _SCORES if last.get(name) is not None}
    counts = {name: int for name in last if name.startswith("prompts")}
    metrics = {f"{name}?": _METRIC for name, value in last.items() if isinstance(value, _NUMBER)}
    return metrics | scores | counts | {"phase?": _PHASE, "label_free_phase?": _PHASE}


def probe_shape(last: Row) -> dict[str, Any]:
    """For a probe of a run whose last held-out reading is `last`."""
    scored = {name: last.get(name) for name in ("accuracy", "loss", "aleatoric", "epistemic")}
    counts = {f"{name}?": int for name in last if name.startswith("prompts_")}
    row = row_shape(scored) | counts | {"value": _NUMBER, "prompts": int, "*": _METRIC}
    return {"label": str, "rows": [row | {"references": _exact_shape(last)}]}


def _exact_shape(last: Row) -> dict[str, Any]:
    """For the exact predictors' scores, beside a model's."""
    graded = {} if last.get("accuracy") is None else {"accuracy": _NUMBER, "undefined": _NUMBER}
    return {"*": {"loss": _METRIC, "total": _METRIC, "*": _METRIC} | graded}


def misfits(value: Any, shape: Any, name: str = "") -> Iterator[str]:
    """A phrase for each place in `value` that does not have its shape."""
    if isinstance(shape, dict) and isinstance(value, Mapping):
        named = {key.removesuffix("?"): own for key, own in shape.items()}
        prefix = f"{name}." if name else ""
        for key in shape:
            if key != "*" and not key.endswith("?") and key not in value:
                yield f"{prefix}{key} is missing"
        for key, item in value.items():
            yield from misfits(item, named.get(key, named.get("*", object)), f"{prefix}{key}")
    elif isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from misfits(item, shape[0], f"{name}[{index}]")
    elif isinstance(shape, tuple):
        if not (isinstance(value, list) and tuple(map(type, value)) == shape):
            yield f"{name} is {value!r:.40}"
    elif isinstance(shape, re.Pattern):
        if not shape.fullmatch(str(value)):
            yield f"{name} is {value!r:.40}"
    elif isinstance(shape, set):
        if not (isinstance(value, str) and value in shape):
            yield f"{name} is {value!r:.40}" if shape else f"{name} does not belong"
    elif isinstance(shape, dict | list) or not isinstance(value, shape):
        yield f"{name} is {value!r:.40}"
