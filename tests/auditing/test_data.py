from collections import Counter

import pytest

from iclscope.auditing.data import read_dataset, set_aside
from iclscope.auditing.design import draw_design
from iclscope.auditing.labels import resolve
from iclscope.errors import UserError


def named(typed, names=None):
    labels = resolve([(label, f"row {n}") for n, label in enumerate(typed, 2)], names)
    return [
        labels.names[labels.index[label]] if label in labels.index else "none" for label in typed
    ]


def read(rows, examples=None):
    return read_dataset(rows, examples, {"text": "text"}, None, None, None)


@pytest.mark.parametrize(
    ("typed", "names", "expected"),
    [
        (
            "Positive Positive positive negative negative",
            None,
            "positive positive positive negative negative",
        ),
        ("Yes yes No. No", None, "Yes Yes No No"),
        ("1.0 1 0,0 +1", None, "1 1 0 1"),
        ("1 0", "bad,good", "good bad"),
        ("1 1", "bad,good", "good good"),
        ("1 2", "bad,good", "bad good"),
        ("1 -1", ["bad", "good"], "good bad"),
        ("10 9", "bad, good", "good bad"),
        ("0 1 2", {0: "bad", 1: "bad", 2: "good"}, "bad bad good"),
        ("hum LOC place", "HUM=person, loc=place", "person place place"),
        ("1 2 5", "a,b,c,d,e", "a b e"),
        ("0 2", "a,b,c", "a c"),
        ("-1 0 1", None, "-1 0 1"),
        ("-1 0 1", "bad,fair,good", "bad fair good"),
        ("-1 0 1", "bad,good", "none bad good"),
        ("-1 0 1 2", None, "none 0 1 2"),
        ("-1 0 1 2", "-1=a,0=b,1=c,2=d", "a b c d"),
        ("-1 -1", "bad,good", "none none"),
        ("yes,but yes no", None, "yes,but yes no"),
        ("a,b a b", '"a,b",a,b', "a,b a b"),
        ("NA eu", "NA,EU", "NA EU"),
    ],
)
def test_labels_become_the_words_that_were_meant(typed, names, expected):
    assert named(typed.split(), names) == expected.split()


@pytest.mark.parametrize(
    ("typed", "names", "message"),
    [
        ("good Good", None, "only one label, 'good'"),
        ("", None, "no label"),
        ("good bad N/A", None, "row 4 has the label 'N/A', which may mean that it has none"),
        ("0 1 2", "bad,good", "row 4 has the label '2', which --label-names does not name"),
        ("pos neg", "good,bad", "does not name"),
        ("0 1", "0=bad,good", "mixes two forms"),
        ("0 1", "0=bad,0=good", "names a label twice"),
        ("1 2 3 4", "a,b,c,d,e", "'a' could be 0 or 1"),
        ("fear,joy joy,fear", None, "a list of labels"),
        ("8 20 8|20", None, "row 4 has the label '8|20', which seems to be a list"),
        ("['joy'] ['fear']", None, "a list of labels"),
        ("0 1", "bad,", "empty name"),
        (" ".join(map(str, range(201))), None, "the limit is 200"),
    ],
)
def test_unclear_labels_are_refused(typed, names, message):
    with pytest.raises(UserError, match=message):
        named(typed.split(), names)


def test_a_test_split_of_minus_ones_has_no_labels():
    examples = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    data = read([{"text": "c", "label": -1}], examples)
    assert (data.labels, data.items[0].label) == (["0", "1"], None)
    assert "-1 was read as no label" in data.notes[0]


@pytest.mark.parametrize("limit", [None, 10])
def test_no_example_has_the_text_of_an_item_however_it_is_typed(rows, limit):
    repeats = [row | {"text": f" {row['text'].upper()}"} for row in rows]
    for data in (read(rows + repeats), read(rows[:30], examples=repeats)):
        data = set_aside(data, 80, 4, limit, seed=0)
        items, examples = (
            {r.fields["text"].lower() for r in part} for part in (data.items, data.examples)
        )
        assert items
        assert len(examples) >= 16
        assert not items & examples


def test_every_row_with_no_label_is_scored_even_if_a_labelled_row_repeats_it(rows):
    data = set_aside(read(rows + [{"text": row["text"]} for row in rows[:40]]), 80, 4, None, 0)
    assert sum(item.label is None for item in data.items) == 40


def test_a_limit_draws_from_the_whole_of_a_sorted_file(rows):
    data = set_aside(read(sorted(rows, key=lambda row: row["label"])), 8, 4, 12, seed=0)
    assert len(data.items) == 12
    assert {item.label for item in data.items} == {0, 1}


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("rare", [1, 2, 10])
def test_a_rare_label_is_never_used_up_as_examples(rare, limit):
    rows = [{"text": f"note {n}", "label": "spam" if n < rare else "ham"} for n in range(100)]
    for seed in range(4):
        data = set_aside(read(rows), 80, 16, limit, seed)
        assert sum(item.label for item in data.items) >= (1 if limit else rare / 2)
        assert sum(example.label for example in data.examples) >= rare // 2
        assert len(data.items) == (limit or 67)


def test_the_design_changes_one_thing_at_a_time(rows):
    def pairs(prompt):
        return [(fields["text"], label) for fields, label in prompt]

    design = draw_design(read(rows).items, 2, shots=8, sets=5, orders=3, seed=0)
    assert len({pair for orders in design.grid for pair in pairs(orders[0])}) == 40
    assert list(design.fewer) == [0, 1, 2, 4]
    for number, orders in enumerate(design.grid):
        first = pairs(orders[0])
        assert Counter(label for _, label in first) == {0: 4, 1: 4}
        assert len({tuple(pairs(order)) for order in orders}) == 3
        assert all(sorted(pairs(order)) == sorted(first) for order in orders)
        one, two, four = (set(pairs(design.fewer[size][number])) for size in (1, 2, 4))
        assert one < two < four < set(first)
        for share, prompts in design.corrupted.items():
            changed = pairs(prompts[number])
            assert [text for text, _ in changed] == [text for text, _ in first]
            assert len(set(changed) - set(first)) == 8 * share
