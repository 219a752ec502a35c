import pytest
from hypothesis import given
from hypothesis import strategies as st

from iclscope.errors import UserError
from iclscope.llm.templates import DEFAULT, Prompter, Template
from iclscope.llm.tokens import Encoder

LABELS = ["negative", "positive"]
SHOTS = [({"text": "a warm film"}, 1), ({"text": "a dull film"}, 0)]


def ids(tokenizer, text):
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def ask(tokenizer, prompt, answers, after=""):
    return Encoder(tokenizer).queries([prompt], answers, after)[0]


@pytest.mark.parametrize(
    ("prompt", "answer"), [("Ans", "wer"), ("Answer: ", "C"), ("Label: ", "positive")]
)
def test_a_token_across_the_boundary_belongs_to_the_answer(bytewise, prompt, answer):
    whole = ids(bytewise, prompt + answer)
    assert ids(bytewise, prompt) + ids(bytewise, answer) != whole
    query = ask(bytewise, f"a film\n{prompt}", [answer, "z"])
    assert query.context + query.answers[0] == ids(bytewise, "a film\n") + whole
    assert query.context + query.answers[1] == ids(bytewise, f"a film\n{prompt}z")


def test_a_space_may_end_the_prompt_or_begin_the_label(bytewise):
    expected = ask(bytewise, "Label:", [f" {label}" for label in LABELS])
    assert ask(bytewise, "Label: ", LABELS) == expected
    assert expected.context == ids(bytewise, "Label:")


@given(
    st.lists(
        st.sampled_from(["Ans", "wer", " ", "\n", "é", ":", "warm", " film", "'", "s"]),
        min_size=30,
        max_size=60,
    )
)
def test_tokenising_only_the_tail_again_changes_nothing(bytewise, chatty, pieces):
    prompt, answers = "a " + "".join(pieces), ["wer", " very good", "s"]
    for tokenizer, opening in ((bytewise, ()), (chatty, (1,))):
        query = ask(tokenizer, prompt, answers)
        found = [query.context + answer for answer in query.answers]
        assert found == [opening + ids(tokenizer, prompt + answer) for answer in answers]


def test_labels_that_share_a_first_token_keep_all_their_tokens(bytewise):
    query = ask(bytewise, "Label: ", ["very good", "very bad"])
    assert query.answers == (ids(bytewise, " very good"), ids(bytewise, " very bad"))
    assert query.forks == [ids(bytewise, " very")]


def test_a_label_that_begins_another_is_scored_with_its_end(bytewise, chatty):
    def answers(tokenizer):
        prompter = Prompter(Encoder(tokenizer), Template(DEFAULT), ["very", "very good"])
        (query,) = prompter.queries(SHOTS, [{"text": "a film"}])
        return [tokenizer.decode(answer) for answer in query.answers]

    assert answers(bytewise) == [" very\n", " very good\n"]
    assert answers(chatty) == ["very</s>", "very good</s>"]


def test_labels_that_the_tokenizer_confuses_are_refused(chatty):
    with pytest.raises(UserError, match="cannot tell apart the labels '好', '坏'"):
        ask(chatty, "Label: ", ["好", "坏", "warm"])


@pytest.mark.parametrize("chat", [False, True])
def test_the_beginning_of_text_token_comes_once_and_nothing_ends_the_prompt(chatty, chat):
    prompter = Prompter(Encoder(chatty), Template(DEFAULT), LABELS, chat=chat)
    (query,) = prompter.queries(SHOTS, [{"text": "a film"}])
    assert query.context[0] == chatty.bos_token_id
    assert query.context.count(chatty.bos_token_id) == 1
    assert query.context.count(chatty.eos_token_id) == (5 if chat else 0)


def test_a_tokenizer_that_adds_nothing_gets_a_start_only_for_an_empty_prompt(bytewise):
    assert ask(bytewise, "", LABELS).context == (bytewise.eos_token_id,)
    assert bytewise.eos_token_id not in ask(bytewise, "Label: ", LABELS).context


def test_a_chat_is_what_the_models_own_template_gives(chatty):
    prompter = Prompter(Encoder(chatty), Template("Text: {text}\n{label}"), LABELS, "Be fair.")
    turns = [
        "Be fair.\n\nText: a warm film",
        "positive",
        "Text: a dull film",
        "negative",
        "Text: a",
    ]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    expected = chatty.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(next(prompter.queries(SHOTS, [{"text": "a"}])).context) == expected


@pytest.mark.parametrize(
    "text", ["<|endoftext|>", "a</s><|turn|>b<s>", "{label}", "{{ 1 + 1 }} {text}"]
)
def test_a_text_stays_text_in_the_prompt(bytewise, chatty, text):
    for tokenizer in (bytewise, chatty):
        prompter = Prompter(Encoder(tokenizer), Template(DEFAULT), LABELS)
        odd, usual = (
            next(prompter.queries([({"text": t}, 0)], [{"text": t}])).context for t in (text, "a")
        )
        special = tokenizer.added_tokens_decoder
        assert [t for t in odd if t in special] == [t for t in usual if t in special]
        assert tokenizer.decode(odd).count(f"Text: {text}\n") == 2
        assert prompter.text([], {"text": text}).count(f"Text: {text}\n") == 1


def test_the_separator_may_be_a_special_token(bytewise):
    prompter = Prompter(Encoder(bytewise), Template(DEFAULT), LABELS, separator="<|endoftext|>")
    (query,) = prompter.queries(SHOTS, [{"text": "<|endoftext|>"}])
    assert query.context.count(bytewise.eos_token_id) == len(SHOTS)


def test_a_template_takes_any_columns_and_literal_braces(bytewise):
    template = Template('{{"a": "{first}", "b": "{text}", "y": "{label}"}}')
    prompter = Prompter(Encoder(bytewise), template, LABELS, separator="\n")
    assert prompter.text([({"first": "1", "text": "2"}, 1)], {"first": "3", "text": "4"}) == (
        '{"a": "1", "b": "2", "y": "positive"}\n{"a": "3", "b": "4", "y": "'
    )


@pytest.mark.parametrize(
    "source",
    [
        "{text}",
        "{label}",
        "{label} {text}",
        "{text} {label} {label}",
        "{text {label}",
        "{} {label}",
        "{text!r} {label}",
    ],
)
def test_a_template_that_cannot_work_is_refused(source):
    with pytest.raises(UserError, match="Write it like"):
        Template(source)
