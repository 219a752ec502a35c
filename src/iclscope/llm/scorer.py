"""The log-probabilities of answers under a causal language model."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from iclscope.calls.isolation import evaluating
from iclscope.errors import UserError
from iclscope.llm import layouts
from iclscope.llm.tokens import Query, Tokens, shared_length

_WINDOWS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")
_LOCAL_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")
_ATTENTION_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_UNLIMITED = 2**31
_CPU_TOKENS, _MAX_TOKENS = 320, 2048  # In one pass. A CPU gains nothing from larger products.


@dataclass(frozen=True)
class Scores:
    """`greedy` says whether greedy decoding writes the answer.

    `features` holds the output layer's input at each fork of each query, in that order.
    """

    log_probs: Float[Tensor, "queries answers"]
    greedy: Bool[Tensor, "queries answers"]
    features: Float[Tensor, "forks d"]

    @staticmethod
    def join(parts: Sequence["Scores"]) -> "Scores":
        return Scores(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


class Scorer:
    """Computes the queries' common prefix once, and the rest in batches of like length.

    Not every architecture can share a cache or take a tree as its attention mask. So each shortcut
    is first tried on a few tokens, and is used only if it agrees with plain forward passes.

    Args:
        model: A `transformers` causal language model, on any device. It is left as it was.
        batch_size: The most queries in one pass. By default, as many as suit the device.
    """

    def __init__(self, model: Any, batch_size: int | None = None) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        config = model.config.get_text_config()
        self.window = next(iter(_sizes(config, _WINDOWS)), _UNLIMITED)
        # A tree mask replaces a model's own, so it serves only where that would hide nothing.
        self._reach = min(self.window, *_sizes(config, _LOCAL_WINDOWS), _UNLIMITED)
        self._batch_size = batch_size or _UNLIMITED
        small = model.device.type == "cpu" and batch_size is None
        self._budget = _CPU_TOKENS if small else _MAX_TOKENS
        arguments = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"
        self._prefix: tuple[Tokens, Any] = ((), None)
        self._choose_shortcuts(config.vocab_size, can_pack="position_ids" in arguments)

    def score(
        self, queries: Sequence[Query], advance: Callable[[int], None] = lambda _: None
    ) -> Scores:
        """`advance` is told how many queries each forward pass has finished."""
        if (longest := max(query.length for query in queries)) > self.window:
            raise UserError(
                f"A prompt has {longest:,} tokens, and the model reads at most {self.window:,}. "
                "Shorten it, or use a model with a longer window."
            )
        # The last token of a context predicts the answer, so it is never left in the cache.
        skip = shared_length([query.context[:-1] for query in queries]) if self.shares else 0
        found: dict[int, Scores] = {}
        with evaluating(self.model):
            for indices in self._batches(queries, skip):
                batch = [queries[index] for index in indices]
                found.update(zip(indices, self._score_batch(batch, skip), strict=True))
                advance(len(batch))
        scores = Scores.join([found[index] for index in range(len(queries))])
        if not scores.log_probs.isfinite().all():
            raise UserError(
                f"The model gives NaN or infinite log-probabilities in {self.model.dtype}. "
                "Use --dtype float32, and if that fails too, check its weights."
            )
        return scores

    def _batches(self, queries: Sequence[Query], skip: int) -> Iterator[list[int]]:
        """Longest first, so that a lack of memory shows at once."""
        batch: list[int] = []
        used = 0
        for index in sorted(range(len(queries)), key=lambda index: -queries[index].length):
            query = queries[index]
            size, room = layouts.tree_size(query, skip), min(self._budget, self._reach - skip)
            if not self.packs or size > self._reach - skip:
                size, room = query.length * len(query.stems), 4 * self._budget
            if batch and (used + size > room or len(batch) == self._batch_size):
                yield batch
                batch, used = [], 0
            batch.append(index)
            used += size
        yield batch

    def _score_batch(self, batch: Sequence[Query], skip: int) -> Iterator[Scores]:
        if self.packs and skip + sum(layouts.tree_size(q, skip) for q in batch) <= self._reach:
            layout = layouts.packed(batch, skip, self.model.dtype)
        else:
            layout = layouts.padded(batch, skip)
        cache = self._cache_of(batch[0].context[:skip], rows=len(layout.inputs["input_ids"]))
        output, features = self._forward(layout, cache, use_cache=cache is not None)
        log_probs = output.logits[0].float().log_softmax(-1)
        sizes = [len(query.stems) for query in batch]
        return map(_read, batch, log_probs.split(sizes), features.float().cpu().split(sizes))

    def _cache_of(self, prefix: Tokens, rows: int) -> Any:
        """A copy for one pass, which will add to it. The last prefix's own is kept."""
        if not prefix:
            return None
        if prefix != self._prefix[0]:
            self._prefix = ((), None)  # Freed before the next is made.
            layout = layouts.padded([Query(prefix, ((0,),))], skip=0)
            output, _ = self._forward(layout, None, use_cache=True)
            self._prefix = (prefix, getattr(output, self._cache_name))
        cache = copy.deepcopy(self._prefix[1])
        if rows > 1:
            cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
        return cache

    def _forward(self, layout: layouts.Layout, cache: Any, use_cache: bool) -> tuple[Any, Tensor]:
        """The output layer, which is half the work of a small model, sees only `places`."""
        seen: list[Tensor] = []

        def select(_: object, arguments: tuple[Tensor, ...]) -> Tensor:
            rows, columns = layout.places.to(arguments[0].device).T
            seen.append(arguments[0][rows, columns])
            return seen[0][None]

        inputs = {name: tensor.to(self.model.device) for name, tensor in layout.inputs.items()}
        if cache is not None:
            inputs[self._cache_name] = cache
        try:
            with self.head.register_forward_pre_hook(select):
                return self.model(**inputs, use_cache=use_cache), seen[0]
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{self.model.device} is out of memory. Lower --batch-size, or use --dtype "
                "bfloat16, fewer examples or a smaller model."
            ) from error

    def _choose_shortcuts(self, vocabulary: int, can_pack: bool) -> None:
        """Set `shares` and `packs` to the fastest pair that gives a plain pass's answers."""
        # From the middle of the vocabulary. Untrained tokens, at its ends, magnify rounding.
        t = tuple((vocabulary // 4 + index) % vocabulary for index in range(14))
        answers = (t[9:10], t[10:12], t[12:14])
        trial = [Query(t[:3] + rest, answers) for rest in (t[3:7], t[7:9], t[4:5])]
        self.shares = self.packs = False
        expected = self.score(trial).log_probs
        tolerance = (2e-4 if self.model.dtype.itemsize >= 4 else 2e-2) * expected.abs().max()
        for self.shares, self.packs in [(True, True)] * can_pack + [(True, False)]:
            try:
                error = (self.score(trial).log_probs - expected).abs().max()
                layers = {type(layer).__name__ for layer in self._prefix[1].layers}
            except Exception:  # Each architecture refuses in a way of its own.
                continue
            if error < tolerance and layers <= _ATTENTION_CACHES:
                return
        self.shares = self.packs = False


def _sizes(config: Any, names: Sequence[str]) -> list[int]:
    values = (getattr(config, name, None) for name in names)
    return [value for value in values if isinstance(value, int) and value > 0]


def _read(
    query: Query, log_probs: Float[Tensor, "stems vocabulary"], features: Float[Tensor, "stems d"]
) -> Scores:
    """Add up each answer's tokens, from the distribution that follows each stem."""
    row = {stem: index for index, stem in enumerate(query.stems)}
    rows = [row[answer[:end]] for answer in query.answers for end in range(len(answer))]
    tokens = [token for answer in query.answers for token in answer]
    lengths = [len(answer) for answer in query.answers]
    terms = log_probs[rows, tokens].cpu()
    best = terms == log_probs.amax(-1).cpu()[rows]
    return Scores(
        torch.stack([part.sum() for part in terms.split(lengths)])[None],
        torch.stack([part.all() for part in best.split(lengths)])[None],
        features[[row[stem] for stem in query.forks]],
    )
