"""The HMM family: pretraining on documents, and few-shot prompts from the same concepts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.errors import UserError
from iclscope.prompts import Condition, Layout, Predictor, Prompts, Script, Tokens
from iclscope.seeds import stream
from iclscope.tasks.base import Probe, Task, check_symbols
from iclscope.tasks.hmm import ginc
from iclscope.tasks.hmm.concept_file import read_mixture
from iclscope.tasks.hmm.config import MAX_TRANSITIONS, HMMConfig, prompt_length
from iclscope.tasks.hmm.description import describe
from iclscope.tasks.hmm.document_file import read_documents
from iclscope.tasks.hmm.filter import Belief, Filter
from iclscope.tasks.hmm.mixture import Mixture
from iclscope.tasks.hmm.prompting import FewShot, draw_patternless, draw_prompts, mislabel, spell
from iclscope.uncertainty import Uncertainty, concatenate

EXAMPLES, LENGTHS = (0, 1, 2, 4, 8, 16, 32, 64), (3, 5, 8, 10)  # The paper's grid.
_DOCUMENT_COST = 4  # A document is longer than a prompt, so it counts as this many.
_TOKENS_A_PROMPT, _FEWEST_WINDOWS = 32, 16  # In the documents that show memorising.
_UNSEEN = 32  # Concepts behind `ood_val`.
_FAMILY = 256  # Concepts in the generalising predictor's prior. None is seen or held out.

_NO_INPUTS = "An input is itself evidence of the concept, so no example can be added without more."
_NO_ORDERS = (
    "An HMM carries its state from one example into the next, so a Bayesian over HMMs may depend "
    "on their order. With task.restart=true each example starts afresh, and order can be tested."
)


class HMMTask(Task):
    clean_query = True

    def __init__(self, config: HMMConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.mixture = mixture = (
            read_mixture(config.mixture) if config.mixture else ginc.generate(config, seed)
        )
        if mixture.delimiter is None:
            raise UserError(
                f"{config.mixture} names no `delimiter`, and prompts need one between their "
                "examples. Add that key."
            )
        self.delimiter = mixture.delimiter
        random = config.pretraining == "random"
        self.pretraining = ginc.noise(mixture.vocabulary, self.delimiter) if random else mixture
        self.layout = Layout(len(mixture.vocabulary), len(mixture.vocabulary), config.window)
        self.description = describe(config, mixture, _FAMILY)
        self.probes = _probes(config)
        self.exchangeable = "context" if config.restart else None
        self.untestable = dict.fromkeys(("martingale", "contracts"), _NO_INPUTS)
        if not config.restart:
            self.untestable["exchangeable"] = _NO_ORDERS
        self._corpus_on: dict[torch.device, tuple[Tensor, Tensor, Tensor, int]] = {}

    @cached_property
    def corpus(self) -> tuple[Int[Tensor, " tokens"], Int[Tensor, " documents"]]:
        """The training documents end to end, and the length of each."""
        config = self.config
        if config.corpus:
            documents = read_documents(Path(config.corpus), self.mixture.vocabulary)
            lengths = torch.tensor([len(document.tokens) for document in documents])
            if lengths.max() <= config.window:
                raise UserError(
                    f"The longest document in {config.corpus} has {lengths.max():,} tokens, too "
                    f"few for task.window={config.window}. Lower task.window."
                )
            return torch.cat([document.tokens for document in documents]), lengths
        _, tokens, _ = self.draw_corpus()
        return tokens.flatten(), torch.full((config.documents,), config.document_length)

    def draw_corpus(self) -> tuple[Int[Tensor, " n"], Int[Tensor, "n t"], Int[Tensor, "n t"]]:
        """The concept, the tokens and the hidden states of each generated training document."""
        generator = stream(self.seed, "corpus")
        concepts = self.pretraining.draw_concepts(self.config.documents, generator)
        return concepts, *self.pretraining.sample(concepts, self.config.document_length, generator)

    def batch(self, size: int, generator: torch.Generator) -> Prompts:
        """Windows of the training documents, each place as likely as any other."""
        window, device = self.config.window, generator.device
        if device not in self._corpus_on:
            tokens, lengths = (part.to(device) for part in self.corpus)
            places = (lengths - window).clamp(min=0).cumsum(0)
            self._corpus_on[device] = tokens, lengths, places, int(places[-1])
        tokens, lengths, places, count = self._corpus_on[device]
        chosen = torch.randint(count, (size,), generator=generator, device=device)
        document = torch.searchsorted(places, chosen, right=True)
        ends = lengths.cumsum(0)[document] - (places[document] - chosen) + 1
        text = tokens[ends[:, None] + torch.arange(-window - 1, 0, device=device)].long()
        return Prompts(text[:, :-1, None], text[:, 1:])

    def condition(
        self, split: str, size: int, generator: torch.Generator, **probed: float
    ) -> Condition:
        """New documents for `train`, and few-shot prompts for the other splits."""
        if split == "train":
            if probed:
                raise UserError(
                    "The train split holds documents, which have no examples to probe. "
                    "Pass --split id_val."
                )
            return self._documents(max(2, size // _DOCUMENT_COST), generator)
        examples = int(probed.get("context", self.config.examples))
        length = int(probed.get("length", self.config.example_length))
        drawn = self.prompts(split, size, examples, length, generator)
        if noise := probed.get("noise"):
            drawn = mislabel(drawn, noise, self.mixture, generator)
        references = {"memorising": partial(_predict, self.filter)}
        if split == "ood_val":
            references["generalising"] = partial(_predict, self._family)
        tokens = drawn.text(self.delimiter)[..., None]
        return Condition(Prompts(tokens, drawn.labels[:, None]), references)

    def fitted_and_new(self, size: int, generator: torch.Generator) -> tuple[Prompts, Prompts]:
        """Windows of training documents, and new documents. Every token of them is scored."""
        size = max(_FEWEST_WINDOWS, size * _TOKENS_A_PROMPT // self.config.window)
        fitted, new = self.batch(size, generator), self._documents(size, generator).prompts
        return replace(fitted, scored=self.config.window), replace(new, scored=self.config.window)

    def prompts(
        self, split: str, size: int, examples: int, length: int, generator: torch.Generator
    ) -> FewShot:
        if split == "patternless":
            return draw_patternless(self.mixture, size, examples, length, generator)
        source = self.mixture if split == "id_val" else self._relatives(_UNSEEN, "unseen")
        return draw_prompts(source, size, examples, length, generator)

    @cached_property
    def exact(self) -> dict[str, Predictor]:
        found: dict[str, Predictor] = {"memorising": _Reader(lambda: self.filter, self.layout)}
        if "generalising" in self.description.references:
            found["generalising"] = _Reader(lambda: self._family, self.layout)
        return found

    @cached_property
    def filter(self) -> Filter:
        """The pretraining mixture's predictor, with the configured remedies."""
        return Filter(self.pretraining, self.config.smoothing, self.config.restart)

    @cached_property
    def _family(self) -> Filter:
        sample = self._relatives(_FAMILY, "family")
        return Filter(sample, self.config.smoothing, self.config.restart)

    @property
    def bayesian(self) -> str:
        """Held-out prompts come from the seen concepts."""
        return "memorising"

    @property
    def priors(self) -> dict[str, str]:
        phrases = {
            "memorising": "over what pretraining drew from",
            "generalising": "over other concepts of the family",
        }
        return {name: phrases[name] for name in self.exact}

    @property
    def seen_and_new(self) -> dict[str, str]:
        splits = {"seen": "id_val", "new": "ood_val"}
        return {kind: split for kind, split in splits.items() if split in self.splits}

    def uncertainty(self, tokens: Tokens) -> Tensor:
        return _predict(self.filter, tokens).epistemic

    def examples(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        k = self.config.example_length
        text = torch.nn.functional.pad(tokens[..., 0], (0, 2), value=self.delimiter)
        if text.shape[1] % (k + 1) or (text[:, k :: k + 1] != self.delimiter).any():
            raise UserError(
                f"These are not few-shot prompts of task.example_length={k}. Make them with "
                "task.encode, or draw them from the split id_val."
            )
        rows = text.unflatten(1, (-1, k + 1))
        return rows[..., : k - 1], rows[:, :-1, k - 1]

    def spell(self, values: Tensor) -> str:
        return " ".join(self.mixture.vocabulary[token] for token in values.flatten().tolist())

    def script(self, tokens: Tokens, horizon: int, generator: torch.Generator) -> Script:
        """The learner writes on from the query, inputs and all, and is then asked it again."""
        query, start = self.examples(tokens)[0][:, -1], tokens.shape[1]
        count = horizon * (self.config.example_length + 1)
        rest = torch.nn.functional.pad(query, (count + 1, 0), value=self.delimiter)
        return Script(
            torch.cat([tokens, rest[..., None]], 1), range(start, start + count), start - 1
        )

    def room(self, tokens: Tokens, window: int) -> int:
        k = self.config.example_length
        return (window - tokens.shape[1] - k) // (k + 1)

    def _encode(self, inputs: Tensor, answers: Tensor) -> Tokens:
        """An input is some tokens, and its answer the next."""
        check_symbols(self.layout.vocabulary, inputs=inputs, answers=answers)
        inputs = torch.atleast_3d(inputs).long()
        examples = torch.cat([inputs[:, :-1], answers.long()[..., None]], -1)
        return spell(examples, inputs[:, -1], self.delimiter)[..., None]

    def _prompts(self, split: str, size: int, generator: torch.Generator) -> Prompts:
        if split == "train":
            return self._documents(size, generator).prompts
        return super()._prompts(split, size, generator)

    def _relatives(self, count: int, name: str) -> Mixture:
        count = min(count, MAX_TRANSITIONS // self.mixture.states**2)
        return ginc.relatives(self.mixture, self.config, count, self.seed, name)

    def _documents(self, size: int, generator: torch.Generator) -> Condition:
        """No remedy here: the mixture itself wrote them."""
        concepts, exact = self.pretraining.draw_concepts(size, generator), Filter(self.pretraining)
        text = self.pretraining.sample(concepts, self.config.window + 1, generator)[0].long()

        def sequence_loss(count: int) -> float:
            first, whole = (
                exact(part).log_probability for part in (text[:count, :1], text[:count])
            )
            return (first - whole).mean().item() / self.config.window

        prompts = Prompts(text[:, :-1, None], text[:, 1:])
        return Condition(prompts, {"memorising": partial(_predict, exact)}, sequence_loss)


def _predict(exact: Filter, tokens: Tokens) -> Uncertainty:
    return concatenate(belief.predict() for belief in exact.pieces(tokens[..., 0]))


class _Reader:
    """A filter as a predictor of every next token. The filter is made on first use."""

    def __init__(self, make: Callable[[], Filter], layout: Layout) -> None:
        self._make, self.layout = make, layout

    def __call__(self, tokens: Tensor) -> Float[Tensor, "batch length classes"]:
        state, following = None, []
        for token in torch.atleast_3d(tokens).split(1, 1):
            log_probs, state = self.decode_step(token, state)
            following.append(log_probs)
        return torch.stack(following, 1)

    def decode_step(
        self, tokens: Tokens, state: list[Belief] | None
    ) -> tuple[Tensor, list[Belief]]:
        belief = self._make()(tokens[..., 0], state[0] if state else None)
        return (belief.posterior[..., None] * belief.conditionals).sum(1).log(), [belief]


def _probes(config: HMMConfig) -> dict[str, Probe]:
    def fits(n: int, k: int) -> bool:
        return prompt_length(n, k) <= config.window

    k = config.example_length
    most = (config.window + 1 - k) // (k + 1)
    lengths = [k for k in LENGTHS if fits(1, k)] or [k]
    return {
        "context": Probe(
            "Examples before the query", [n for n in EXAMPLES if fits(n, k)], most, True
        ),
        "noise": Probe("Label noise in the context", [0, 0.2, 0.4, 0.6, 0.8, 1], 1),
        "grid": Probe(
            "Examples (n) and their length (k)",
            cells=[{"context": n, "length": k} for k in lengths for n in EXAMPLES if fits(n, k)],
        ),
    }
