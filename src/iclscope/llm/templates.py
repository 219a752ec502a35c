"""How examples and an item become a prompt, as plain text or as a chat."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import Formatter

from jinja2 import TemplateError

from iclscope.errors import UserError
from iclscope.llm.tokens import Encoder, Query

DEFAULT = "Text: {text}\nLabel: {label}"

Fields = Mapping[str, str]
Shot = tuple[Fields, int]  # An example, and the label that it is shown with.

# Noncharacters that keep the item's and the answer's places while a chat template is rendered.
_ITEM, _ANSWER = "\ufdd1", "\ufdd2"


class Template:
    """Text with `{label}` after `{text}`, or after the names of any other columns."""

    def __init__(self, source: str) -> None:
        fix = f"Write it like {DEFAULT!r}, with {{{{ and }}}} for braces that are text."
        try:
            parts = list(Formatter().parse(source))
        except ValueError as error:
            raise UserError(f"The template has a brace with no partner. {fix}") from error
        names = [name for _, name, _, _ in parts]
        fields = [name for name in names if name is not None]
        if "" in fields or any(spec or conversion for _, _, spec, conversion in parts):
            raise UserError(f"The template has braces around more or less than a name. {fix}")
        if len(fields) < 2 or fields[-1] != "label" or "label" in fields[:-1]:
            raise UserError(f"The template needs {{text}}, and then {{label}} once. {fix}")
        end = names.index("label")
        self.fields = list(dict.fromkeys(fields[:-1]))
        self._question = [(words, name) for words, name, _, _ in parts[:end]]
        self._question.append((parts[end][0], None))
        self.ending = "".join(words for words, *_ in parts[end + 1 :])

    def question(self, fields: Fields) -> str:
        """All that comes before the label. Values are put in once, and never read for braces."""
        return "".join(words + (fields[name] if name else "") for words, name in self._question)


class Prompter:
    """Writes prompts for one model. Only the template and the instruction can hold special tokens.

    In a chat, each example is a user's turn and an assistant's. The instruction opens the first,
    since some chat templates have no system role. `chat=None` uses a chat if the model has one.
    """

    def __init__(
        self,
        encoder: Encoder,
        template: Template,
        labels: Sequence[str],
        instruction: str | None = None,
        separator: str = "\n\n",
        chat: bool | None = None,
    ) -> None:
        has_chat = bool(encoder.tokenizer.chat_template)
        if chat and not has_chat:
            raise UserError("The model has no chat template. Leave out --chat.")
        self._encoder, self._template, self._separator = encoder, template, separator
        self._labels = [encoder.literal(label) for label in labels]
        self.chat = has_chat if chat is None else chat
        if instruction is None and self.chat:
            instruction = f"Answer with one of these labels alone: {', '.join(self._labels)}."
        self._opening = instruction + separator if instruction else ""

    def queries(self, shots: Sequence[Shot], items: Iterable[Fields]) -> Iterator[Query]:
        before, between, after = self._frame(shots)
        for item in items:
            prompt = before + self._question(item) + between
            yield from self._encoder.queries([prompt], self._labels, after)

    def text(self, shots: Sequence[Shot], item: Fields) -> str:
        """The prompt, up to where the label goes."""
        before, between, _ = self._frame(shots)
        return self._encoder.readable(before + self._question(item) + between)

    def _question(self, fields: Fields) -> str:
        literal = {name: self._encoder.literal(value) for name, value in fields.items()}
        question = self._template.question(literal)
        return question.strip() if self.chat else question

    def _frame(self, shots: Sequence[Shot]) -> tuple[str, str, str]:
        """What stands before the item, between it and the label, and after the label."""
        ending = self._template.ending
        turns = [(self._question(fields), self._labels[label] + ending) for fields, label in shots]
        if not self.chat:
            examples = "".join(question + answer + self._separator for question, answer in turns)
            return self._opening + examples, "", f"{ending}{self._separator}A"
        messages = [
            {"role": role, "content": content}
            for turn in (*turns, (_ITEM, _ANSWER + ending))
            for role, content in zip(("user", "assistant"), turn, strict=True)
        ]
        messages[0]["content"] = self._opening + messages[0]["content"]
        try:
            chat = self._encoder.tokenizer.apply_chat_template(messages, tokenize=False)
            before, rest = chat.rsplit(_ITEM, 1)
            between, after = rest.split(_ANSWER)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The model's chat template cannot write these turns ({error}). Use --no-chat."
            ) from error
        return before, between, after
