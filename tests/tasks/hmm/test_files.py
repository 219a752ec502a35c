import copy
import json

import pytest
import torch
from torch.testing import assert_close

from iclscope.errors import UserError
from iclscope.tasks.hmm import Filter, ginc, read_mixture
from iclscope.tasks.hmm.concept_file import mixture_json
from iclscope.tasks.hmm.config import HMMConfig
from iclscope.tasks.hmm.document_file import read_documents

GENERAL = {
    "vocabulary": ["/", "a", "b"],
    "emission": [[1, 0, 0], [0, 0.9, 0.1], [0, 0.2, 0.8]],
    "concepts": [
        {"start": [0.2, 0.4, 0.4], "transition": [[0, 0.5, 0.5], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]]},
        {"start": [0.2, 0.4, 0.4], "transition": [[0, 0.5, 0.5], [0.1, 0.1, 0.8], [0.1, 0.8, 0.1]]},
    ],
}
FACTORIAL = json.loads(
    mixture_json(ginc.generate(HMMConfig(vocabulary=4, entities=2, properties=3, concepts=2), 0))
)
GONE = object()


@pytest.fixture
def read(tmp_path):
    def read(tree, *place, value=GONE):
        node = tree = copy.deepcopy(tree)
        for key in place[:-1]:
            node = node[key]
        if place and value is GONE:
            del node[place[-1]]
        elif place:
            node[place[-1]] = value
        (tmp_path / "mixture.json").write_text(json.dumps(tree))
        return read_mixture(tmp_path / "mixture.json")

    return read


@pytest.mark.parametrize("tree", [GENERAL, FACTORIAL])
def test_a_written_mixture_reads_back(read, tree):
    first = read(tree)
    second = read(json.loads(mixture_json(first)))
    assert (first.vocabulary, first.delimiter) == (second.vocabulary, 0)
    for name in ("prior", "start", "transition", "emission", "prompt_starts"):
        assert_close(getattr(first, name), getattr(second, name))


def test_a_smaller_concept_keeps_its_documents_beside_a_larger_one(read):
    small = {"start": [0.3, 0.7], "transition": [[0.1, 0.9], [0.4, 0.6]]}
    small["emission"] = [[1, 0, 0], [0, 0.5, 0.5]]
    alone = read({"vocabulary": GENERAL["vocabulary"], "concepts": [small]})
    tokens = torch.tensor([[1, 0, 2, 2, 0, 0, 1]])
    padded = Filter(read(GENERAL, "concepts", 1, value=small))(tokens)
    assert_close(padded.log_evidence[:, 1:], Filter(alone)(tokens).log_evidence)


def test_weights_tokens_in_memory_and_rounded_rows_are_understood(read):
    tree = copy.deepcopy(FACTORIAL)
    tree["memory"] = [[tree["vocabulary"][i] for i in row] for row in tree["memory"]]
    tree["concepts"][0] |= {"weight": 1.5, "property_transition": [[0.33333] * 3] * 3}
    mixture = read(tree)
    assert mixture.memory.tolist() == FACTORIAL["memory"]
    assert mixture.prior.tolist() == pytest.approx([0.75, 0.25])
    assert_close(mixture.transition.sum(-1), torch.ones(2, 6).double())


@pytest.mark.parametrize(
    ("tree", "place", "value", "message"),
    [
        (
            GENERAL,
            ("concepts", 1, "transition", 2),
            [0.1, 0.1, 0.1],
            r"concepts\[1\].transition\[2\] sums to 0.3, not 1",
        ),
        (
            GENERAL,
            ("concepts", 0, "transition", 1),
            [0.5, 0.5],
            r"transition\[1\] has 2 entries.* needs 3",
        ),
        (GENERAL, ("emission",), [[1, 0, 0]], r"emission has 1 rows"),
        (GENERAL, ("emission",), GONE, r"concepts\[0\] has no `emission`"),
        (GENERAL, ("concepts", 0, "start", 1), float("nan"), r"start\[1\] is NaN"),
        (GENERAL, ("concepts", 0, "start"), [-0.2, 0.6, 0.6], r"start\[0\] is -0.2"),
        (GENERAL, ("concepts", 0, "start", 1), "0,4", r'start\[1\] is "0,4"'),
        (GENERAL, ("concepts", 0, "transitions"), [], "Did you mean transition"),
        (GENERAL, ("concepts", 0, "weight"), 2, r"concepts\[1\] has no `weight`"),
        (GENERAL, ("concepts",), [], "at least one"),
        (GENERAL, ("concepts", 1), 7, r"concepts\[1\] is not a JSON object"),
        (GENERAL, ("vocabulary", 2), "a", r"vocabulary\[2\] repeats"),
        (GENERAL, ("vocabulary", 2), "b c", "no space"),
        (GENERAL, ("delimiter",), "#", "not in the vocabulary"),
        (GENERAL, ("emission", 0), [0, 1, 0], "no state emits the delimiter"),
        (GENERAL, ("prompt_start",), [1, 0], "prompt_start has 2 entries"),
        (GENERAL, ("format_version",), 2, "Upgrade iclscope"),
        (GENERAL, ("concepts", 0, "start"), [1] + [0] * 2000, "past the limits"),
        (FACTORIAL, ("memory", 1, 2), 9, r"memory\[1\]\[2\] is 9.*from 0 to 3"),
        (FACTORIAL, ("memory", 1), [0], r"memory\[1\] has 1 entries"),
        (FACTORIAL, ("concepts", 1, "entity_transition"), GONE, "has no `entity_transition`"),
    ],
)
def test_a_mistake_in_a_mixture_is_named_with_its_place(read, tree, place, value, message):
    with pytest.raises(UserError, match=f"mixture.json: .*{message}"):
        read(tree, *place, value=value)


LINES = '{"text": "a \\/ b", "label": "a", "n_examples": 1}\n{"text": "b b", "hmm_idx": "1"}\n'


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        ("\n" + LINES).replace("\n", "\r\n\r\n").encode(),
        LINES.replace('"text"', '"Text"').replace(": 1}", ": 1.0}").encode(),
        json.dumps(list(map(json.loads, LINES.splitlines())), indent=2).encode(),
    ],
)
def test_documents_read_alike_however_they_were_saved(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    found = read_documents(tmp_path / "file", GENERAL["vocabulary"])
    assert [(d.tokens.tolist(), d.label, d.examples, d.concept) for d in found] == [
        ([1, 0, 2], 1, 1, None),
        ([2, 2], None, None, 1),
    ]


def test_plain_text_has_a_document_on_each_line(tmp_path):
    (tmp_path / "val.txt").write_text("a / b\n\nb\tb \n")
    found = read_documents(tmp_path / "val.txt", GENERAL["vocabulary"])
    assert [document.tokens.tolist() for document in found] == [[1, 0, 2], [2, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"text": "a b zz"}', "line 3, token 3: 'zz' is not in the mixture's vocabulary"),
        ('{"text": "A"}', "did you mean 'a'"),
        ('{"text": "a", "label": "q"}', "line 1, `label`: 'q'"),
        ('{"tokens": "a"}', "line 1 has no tokens under `text`"),
        ('{"text": "a", "n_examples": -1}', "`n_examples`"),
        (LINES + '{"text": "a"', "not valid JSON at line 3"),
        ('{"text": "a", "TEXT": "b"}', "sets `text` twice"),
        ("[" * 100_000, "nested too deep"),
        ("// my prompts\n" + LINES, "no comments"),
        ("\n", "holds no documents"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_documents_is_named_with_its_place(tmp_path, content, message):
    (tmp_path / "documents.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        read_documents(tmp_path / "documents.jsonl", GENERAL["vocabulary"])
