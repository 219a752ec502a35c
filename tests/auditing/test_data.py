from collections import Counter

import pytest
from scipy import stats

from iclscope.auditing.data import read_dataset
from iclscope.auditing.design import draw_design
from iclscope.auditing.labels import resolve
from iclscope.auditing.split import draw_split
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
        (" ".join(map(str, [*range(201)] * 3)), None, "the limit is 200"),
    ],
)
def test_unclear_labels_are_refused(typed, names, message):
    with pytest.raises(UserError, match=message):
        named(typed.split(), names)


ANSWERS = [f"answer {letter}{number}" for letter in "abcd" for number in range(25)]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (ANSWERS, "free text"),
        (ANSWERS[:12], "free text"),
        ([f"a reply, which is a whole {one}" for one in ANSWERS] * 2, "free text"),
        (["yes", "no"] * 30 + ANSWERS[:40], "free text"),
        ([f"{n / 7:.2f}" for n in range(30)] * 10, "measurements"),
        ([f"${n},99" for n in range(20)], "measurements"),
        ([str(n) for n in range(100)], "measurements"),
        ([str(n) for n in range(18, 60)] * 3, "measurements"),
    ],
)
def test_free_text_and_measurements_are_not_classes(typed, cause):
    with pytest.raises(UserError, match=f"seem to be {cause}"):
        named(typed)
    assert named(typed, list(dict.fromkeys(typed))) == typed


@pytest.mark.parametrize(
    "typed",
    [
        [str(n) for n in range(77)] * 2,
        [str(n) for n in range(100, 3100, 100)] * 6,
        ["200", "404", "500"],
        [f"{n / 2:g}" for n in range(1, 11)] * 3,
        ANSWERS[:77] * 2,
    ],
)
def test_codes_scales_and_many_names_are_classes(typed):
    assert named(typed) == typed


def test_examples_may_show_each_class_once():
    examples = [{"text": f"text {n}", "label": label} for n, label in enumerate(ANSWERS)]
    assert len(read([{"text": "a"}], examples).labels) == 100


def test_a_test_split_of_minus_ones_has_no_labels():
    examples = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    data = read([{"text": "c", "label": -1}], examples)
    assert (data.labels, data.items[0].label) == (["0", "1"], None)
    assert "-1 was read as no label" in data.notes[0]


def notes(count, rare=0):
    return [{"text": f"note {n}", "label": "spam" if n < rare else "ham"} for n in range(count)]


def rows_in(split, part):
    return [split.items[index].row for index in part]


@pytest.mark.parametrize("limit", [None, 10])
def test_no_example_has_the_text_of_an_item_however_it_is_typed(rows, limit):
    repeats = [row | {"text": f" {row['text'].upper()}"} for row in rows]
    for data in (read(rows + repeats), read(rows[:30], examples=repeats)):
        split = draw_split(data, 80, 4, limit, seed=0)
        items, examples = (
            {r.fields["text"].lower() for r in part} for part in (split.items, split.examples)
        )
        assert items
        assert len(examples) >= 4
        assert not items & examples


def test_every_row_with_no_label_is_scored_even_if_a_labelled_row_repeats_it(rows):
    data = read(rows + [{"text": row["text"]} for row in rows[:40]])
    assert sum(item.label is None for item in draw_split(data, 80, 4, None, 0).items) == 40


@pytest.mark.parametrize("limit", [None, 50])
def test_the_test_rows_are_drawn_with_no_look_at_labels_or_texts(limit):
    stock = [row | {"text": "stock"} if n % 5 == 0 else row for n, row in enumerate(notes(300, 9))]
    splits = [draw_split(read(rows), 80, 16, limit, 0) for rows in (notes(300, 150), stock)]
    assert rows_in(splits[0], splits[0].test_rows) == rows_in(splits[1], splits[1].test_rows)
    tested = {splits[1].items[index].key for index in splits[1].test_rows}
    assert ("stock",) in tested
    assert not tested & {splits[1].items[index].key for index in splits[1].choosing}


def test_every_row_and_every_text_is_as_likely_to_be_tested_as_any_other():
    data, rows, texts = read(notes(60, rare=6) + notes(5, rare=5) * 4), Counter(), Counter()
    for seed in range(100):
        split = draw_split(data, 80, 8, None, seed)
        rows.update(rows_in(split, split.test_rows))
        texts.update(split.items[index].key for index in split.test_texts)
    assert (len(rows), len(texts)) == (80, 60)
    assert stats.chisquare(list(rows.values())).pvalue > 0.05
    assert stats.chisquare(list(texts.values())).pvalue > 0.05


def test_a_file_in_which_every_row_is_copied_still_has_examples():
    split = draw_split(read(notes(100, rare=50) * 10), 80, 16, None, 0)
    assert len(split.examples) >= 16
    assert len(split.test_texts) >= 50


def test_a_rare_label_has_an_example_unless_the_test_rows_hold_it_all():
    for seed in range(20):
        split = draw_split(read(notes(200, rare=3)), 16, 16, None, seed)
        is_shown = any(example.label for example in split.examples)
        assert is_shown == (split.truth[split.test_rows].sum() < 3)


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
