import copy
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iclscope.errors import UserError
from iclscope.llm.interface import Request
from iclscope.llm.templates import DEFAULT, Prompter, Template
from iclscope.llm.tokens import Encoder

LABELS = ["negative", "positive"]
SHOTS = [({"text": "a warm film"}, 1), ({"text": "a dull film"}, 0)]


def ids(tokenizer, text):
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def ask(tokenizer, prompt, answers, after=""):
    return Encoder(tokenizer).query(Request(prompt, tuple(answers), after))


def prompted(tokenizer, shots, text, labels=LABELS, template=DEFAULT, today=None, **settings):
    encoder = Encoder(tokenizer, today)
    settings = {"chat": bool(tokenizer.chat_template), "literal": encoder.literal} | settings
    request = Prompter(Template(template), labels, **settings).request(shots, {"text": text})
    return encoder.query(request)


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


@pytest.mark.slow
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
        query = prompted(tokenizer, SHOTS, "a film", ["very", "very good"])
        return [tokenizer.decode(answer) for answer in query.answers]

    assert answers(bytewise) == [" very\n", " very good\n"]
    assert answers(chatty) == ["very</s>", "very good</s>"]


def test_labels_that_the_tokenizer_confuses_are_refused(chatty):
    with pytest.raises(UserError, match="cannot tell apart the labels '好', '坏'"):
        ask(chatty, "Label: ", ["好", "坏", "warm"])


@pytest.mark.parametrize("chat", [False, True])
def test_the_beginning_of_text_token_comes_once_and_nothing_ends_the_prompt(chatty, chat):
    query = prompted(chatty, SHOTS, "a film", chat=chat)
    assert query.context[0] == chatty.bos_token_id
    assert query.context.count(chatty.bos_token_id) == 1
    assert query.context.count(chatty.eos_token_id) == (5 if chat else 0)


def test_a_tokenizer_that_adds_nothing_gets_a_start_only_for_an_empty_prompt(bytewise):
    assert ask(bytewise, "", LABELS).context == (bytewise.eos_token_id,)
    assert bytewise.eos_token_id not in ask(bytewise, "Label: ", LABELS).context


def chat_template(turn="{{ m.content }}", reply="<|turn|>assistant\n", start="{{ bos_token }}"):
    return (
        f"{start}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{turn}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{reply}{{% endif %}}"
    )


# Each with what it has taught its model to write before a label.
CHATS = {
    "plain": (chat_template(), ""),
    "no beginning-of-text token": (chat_template(start=""), ""),
    "more in the last reply": (
        chat_template("{{ '<think></think>' if loop.last and m.role != 'user' }}{{ m.content }}"),
        "",
    ),
    "more in the reply's opening": (chat_template(reply="<|turn|>assistant\nAnswer:\n"), ""),
    "changes the text": (chat_template("{{ m.content | replace('warm', 'cold') | upper }}"), ""),
    "a space before a reply": (chat_template("{{ ' ' if m.role != 'user' }}{{ m.content }}"), " "),
    "ends in a space": (chat_template(reply="<|turn|>assistant: "), ""),
}


@pytest.mark.parametrize("kind", CHATS)
def test_a_chat_is_the_very_tokens_that_a_server_would_feed(chatty, bytewise, kind):
    turns = ["Be fair.\n\nText: a warm film", "positive", "Text: a dull film", "negative"]
    turns.append("Text: warm")
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    for tokenizer in map(copy.copy, (chatty, bytewise)):
        tokenizer.chat_template, lead = CHATS[kind]
        query = prompted(
            tokenizer, SHOTS, "warm", template="Text: {text}\n{label}", instruction="Be fair."
        )
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert list(query.context) == expected["input_ids"]
    assert list(query.answers) == [ids(bytewise, lead + label) for label in LABELS]


def test_a_chat_prints_the_date_that_it_is_given_and_asks_for_no_thinking(bytewise):
    tokenizer = copy.copy(bytewise)
    tokenizer.chat_template = chat_template(
        start="{{ strftime_now('%d %b %Y') }}{{ ' at once' if enable_thinking is false }}"
    )
    query = prompted(tokenizer, [], "a", today=date(2001, 2, 3))
    assert tokenizer.decode(query.context).startswith("03 Feb 2001 at once")


@pytest.mark.parametrize(
    "text", ["<|endoftext|>", "a</s><|turn|>b<s>", "{label}", "{{ 1 + 1 }} {text}"]
)
def test_a_text_stays_text_in_the_prompt(bytewise, chatty, text):
    for tokenizer in (bytewise, chatty):
        odd, usual = (prompted(tokenizer, [({"text": t}, 0)], t).context for t in (text, "a"))
        special = tokenizer.added_tokens_decoder
        assert [t for t in odd if t in special] == [t for t in usual if t in special]
        assert tokenizer.decode(odd).count(f"Text: {text}\n") == 2


def test_the_separator_may_be_a_special_token(bytewise):
    query = prompted(bytewise, SHOTS, "<|endoftext|>", separator="<|endoftext|>")
    assert query.context.count(bytewise.eos_token_id) == len(SHOTS)


def test_a_template_takes_any_columns_and_literal_braces(bytewise):
    template = Template('{{"a": "{first}", "b": "{text}", "y": "{label}"}}')
    prompter = Prompter(template, LABELS, separator="\n")
    request = prompter.request([({"first": "1", "text": "2"}, 1)], {"first": "3", "text": "4"})
    assert request.prompt == ('{"a": "1", "b": "2", "y": "positive"}\n{"a": "3", "b": "4", "y": "')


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
