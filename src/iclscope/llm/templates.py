"""How examples and an item become a prompt, as plain text or as a chat."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter

from iclscope.errors import UserError
from iclscope.llm.interface import Request

DEFAULT = "Text: {text}\nLabel: {label}"

Fields = Mapping[str, str]
Shot = tuple[Fields, int]  # An example, and the label that it is shown with.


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
        self.source = source
        self.fields = list(dict.fromkeys(fields[:-1]))
        self._question = [(words, name) for words, name, _, _ in parts[:end]]
        self._question.append((parts[end][0], None))
        self.ending = "".join(words for words, *_ in parts[end + 1 :])

    def question(self, fields: Fields) -> str:
        """Return all that comes before the label. Values are never read for braces."""
        return "".join(words + (fields[name] if name else "") for words, name in self._question)


@dataclass(frozen=True)
class Prompter:
    """Writes requests. The user's texts and labels pass through the model's `literal`, so only
    the template, the instruction and the separator can hold special tokens.

    In a chat, each example is a user's turn and an assistant's. The instruction opens the first,
    since some chat templates have no system role. By default it lists the labels.
    """

    template: Template
    labels: Sequence[str]
    instruction: str | None = None
    separator: str = "\n\n"
    chat: bool = False
    literal: Callable[[str], str] = str
    any_case: bool = True

    def request(self, shots: Sequence[Shot], item: Fields) -> Request:
        """Return the request for an item's label, after these examples."""
        labels = tuple(map(self.literal, self.labels))
        ending = self.template.ending
        instruction = self.instruction
        if instruction is None and self.chat:
            instruction = f"Answer with one of these labels alone: {', '.join(labels)}."
        turns = []
        for fields, label in shots:
            turns += [self._question(fields), labels[label] + ending]
        turns.append(self._question(item))
        if instruction:
            turns[0] = instruction + self.separator + turns[0]
        row = tuple(item[name] for name in self.template.fields)
        if self.chat:
            roles = ["user", "assistant"] * len(shots) + ["user"]
            messages = tuple(zip(roles, turns, strict=True))
            return Request(messages, labels, ending, row, self.any_case)
        pairs = zip(turns[:-1:2], turns[1::2], strict=True)
        text = "".join(question + answer + self.separator for question, answer in pairs) + turns[-1]
        return Request(text, labels, f"{ending}{self.separator}A", row, self.any_case)

    def _question(self, fields: Fields) -> str:
        literal = {name: self.literal(cell) for name, cell in fields.items()}
        question = self.template.question(literal)
        return question.strip() if self.chat else question
