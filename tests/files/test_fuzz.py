"""Whatever is done to a good file, its reader gives a result or a `UserError`."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iclscope.errors import UserError
from iclscope.files.matrix import read_matrix
from iclscope.files.tables import ColumnSpec, read_table
from iclscope.tasks.hmm import read_mixture
from iclscope.tasks.hmm.document_file import read_documents
from iclscope.training.recipes import load_config

CHAIN = [[0.5, 0.5], [0, 1]]
GENERAL = {"emission": CHAIN, "concepts": [{"start": [1, 0], "weight": 2, "transition": CHAIN}]}
GINC = {
    "memory": [["/", 1]],
    "prompt_start": [[0, 1]],
    "concepts": [{"start": [1, 0], "entity_transition": [[1]], "property_transition": CHAIN}],
}
MIXTURES = [{"vocabulary": ["/", "a"], "delimiter": "/", **form} for form in (GENERAL, GINC)]


def table(path):
    return read_table(path, ColumnSpec(str(path), ["text"], ["label"]))


def documents(path):
    return read_documents(path, ["/", "a"])


READERS = {
    "a.yaml": (
        lambda path: load_config(str(path)),
        "recipe: grok\ntask: &t\n  p: 13\nwhen:\n  seed=0:\n    model: {tied: true}\n",
    ),
    "a.csv": (table, 'Title\ntext,label\n"a, ""b""",1\nc,0\n'),
    "a.tsv": (table, 'text\tlabel\n"a" b\t1\nc\t0\n'),
    "a.txt": (table, "1 a b\n0 c\n"),
    "a.jsonl": (table, '{"text": "a", "label": 1}\n{"text": "c", "label": null}\n'),
    "x.csv": (read_matrix, ";a;b\n0;1,5;-2e3\n1;3;4\n"),
    "documents.jsonl": (documents, '{"text": "a / a", "label": "a", "hmm_id": 0}\n'),
    "documents.txt": (documents, "a / a\n/ a\n"),
    "mixture.json": (read_mixture, json.dumps(MIXTURES[1])),
}
PIECES = [*"\n\r\t ,;|\"'\\{}[]:#&*!?%-.=0\0\x0c\x85\ufeff\u2028²٣é"]
PIECES += ["*t", "null", "NaN", "1e999", "9" * 5000, "\\ud800", "\\U99999999", "task", "text", "~x"]
EDITS = st.lists(
    st.tuples(st.integers(0, 250), st.integers(0, 4), st.sampled_from(PIECES)), max_size=5
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from(["a", "/", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("start"), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def places(tree):
    """Every container in `tree`, with each of its keys."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


@pytest.mark.parametrize("name", READERS)
@given(edits=EDITS)
def test_edited_text_is_read_or_explained(folder, name, edits):
    read, text = READERS[name]
    for place, cut, piece in edits:
        start = place % len(text)
        text = text[:start] + piece + text[start + cut :]
    (folder / name).write_bytes(text.encode())
    with suppress(*[UserError] * bool(edits)):  # With no edit, it must be read.
        read(folder / name)


@given(st.sampled_from(MIXTURES), st.integers(0, 99), VALUES)
def test_a_mixture_with_any_value_anywhere_is_proper_or_explained(folder, mixture, place, value):
    tree = json.loads(json.dumps(mixture))
    options = list(places(tree))
    container, key = options[place % len(options)]
    container[key] = value
    (folder / "any.json").write_text(json.dumps(tree))
    with suppress(UserError):
        found = read_mixture(folder / "any.json")
        for rows in (found.prior, found.start, found.transition, found.emission):
            assert ((rows.sum(-1) - 1).abs() < 1e-9).all()
