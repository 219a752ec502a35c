"""The log-probabilities of answers under a model whose weights are here."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from iclscope.calls.heads import Head, Readout
from iclscope.calls.isolation import isolated_eval, uncompiled
from iclscope.errors import UserError
from iclscope.llm import layouts
from iclscope.llm.head import tapped
from iclscope.llm.interface import Scores, TooLongError
from iclscope.llm.letter_case import LIKELY
from iclscope.llm.prefix import Prefix
from iclscope.llm.tokens import TokenIds, TokenQuery, shared_length

UNLIMITED = 2**31

_WINDOWS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length")
_LOCAL_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")
_CPU_TOKENS = 320  # In one pass. A CPU gains nothing from larger products.
_MAX_TOKENS = 2048
_RECHECK = 1.25  # How much longer than any checked so far a query must be, to be checked too.
_SAMPLE = 8  # Tokens that show what a model does after its output layer.


class Scorer:
    """For a causal model: computes the queries' common prefix once, and the rest in batches.

    Not every architecture or adapter can take padding (`batches`), share a cache (`shares`) or
    take a tree as its attention mask (`packs`). So these shortcuts are compared with plain forward
    passes, first on a few tokens and then on real queries as they get longer, and are given up one
    by one until the two agree.

    Args:
        model: A `transformers` or `peft` model, on any device. It is left as it was.
        batch_size: The most queries in one pass. By default, as many as suit the device.
    """

    def __init__(self, model: Any, batch_size: int | None = None) -> None:
        self.model = model
        self.head = model.get_output_embeddings()
        present = (weights.device for weights in model.parameters() if not weights.is_meta)
        self.device = next(present, torch.device("cpu"))  # Offloaded weights are on "meta".

        config = model.config.get_text_config()
        adapters = list(getattr(model, "peft_config", {}).values())
        virtual = max((getattr(a, "num_virtual_tokens", 0) or 0 for a in adapters), default=0)
        self.window = next(iter(_sizes(config, _WINDOWS)), UNLIMITED) - virtual
        self._rescales_at = _rescaling_length(config) - virtual
        # A tree mask replaces a model's own, so it serves only where that would hide nothing.
        self._reach = min(self.window, *_sizes(config, _LOCAL_WINDOWS), UNLIMITED)

        self._batch_size = batch_size or UNLIMITED
        is_small = self.device.type == "cpu" and batch_size is None
        self._budget = _CPU_TOKENS if is_small else _MAX_TOKENS
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._arguments = inspect.signature(base.forward).parameters
        self._cache_name = "cache" if "cache" in self._arguments else "past_key_values"
        self._last_prefix: tuple[TokenIds, Prefix] | None = None
        self._checked = 0  # The length of the longest query on which the shortcuts have agreed.

        # These adapters act on the prompt as a whole, so it cannot be fed in parts.
        whole = virtual or any(getattr(a, "alora_invocation_tokens", None) for a in adapters)
        # Lily weighs its experts by the mean over a whole pass, so each prompt needs its own.
        self.batches = not any(adapter.peft_type == "LILY" for adapter in adapters)
        self.shares = self.batches and not whole
        self.packs = self.shares and "position_ids" in self._arguments
        self._try_shortcuts(config.vocab_size)

    @property
    def reads_on(self) -> bool:
        """Whether `read_on` gives what one pass over the whole would, at any length that fits."""
        return self.shares and self._rescales_at >= self.window

    def read_on(
        self, tokens: Int[Tensor, "rows length"], prefix: Prefix | None = None
    ) -> tuple[Float[Tensor, "rows vocabulary"], Prefix]:
        """Read tokens after a prefix, which is used up.

        Returns:
            The logits that follow each row's last token, and the prefix that ends there.
        """
        with isolated_eval(self.model), uncompiled():
            return self._read_on(tokens, prefix)

    def last_logits(
        self, tokens: Int[Tensor, "rows length"], count: int
    ) -> Float[Tensor, "rows count vocabulary"]:
        """Return the logits that follow each of the last `count` tokens of each row."""
        with isolated_eval(self.model), uncompiled():
            inputs = {"input_ids": tokens, "use_cache": False}
            output, _ = self._forward(inputs, lambda hidden: hidden[:, -count:])
        return output.logits

    def length(self, query: TokenQuery) -> int:
        """Return the positions of the window that a query takes."""
        return query.length

    def score(
        self, queries: Sequence[TokenQuery], advance: Callable[[int], None] = lambda _: None
    ) -> Scores:
        """Score the queries. `advance` is told how many each forward pass has finished."""
        longest = max(map(self.length, queries))
        if longest > self.window:
            raise TooLongError(
                f"A prompt has {longest:,} tokens, and the model reads at most {self.window:,}. "
                "Shorten it, or use a model with a longer window."
            )
        distinct = list(dict.fromkeys(queries))
        with isolated_eval(self.model), uncompiled():
            quick = [query for query in distinct if self.length(query) <= self._rescales_at]
            found = self._by_shortcuts(quick, advance) if quick and self.batches else {}
            while found and not self._still_agrees(found):
                self._give_up_one()
                found = self._by_shortcuts(quick, lambda _: None) if self.batches else {}
            for query in distinct:
                if query not in found:
                    found[query] = self._plain(query)
                    advance(1)
        if len(queries) > len(distinct):
            advance(len(queries) - len(distinct))
        return self._finite(Scores.join([found[query] for query in queries]))

    def readout(self, query: TokenQuery) -> Readout:
        """Return the map from `Scores.features` to logits, as a plain pass on `query` bears out."""
        inputs = self._inputs(query.context[-_SAMPLE:], query.answers[0][:1])
        head = Head(self.model, self.head, lambda model, batch: model(**self._moved(batch)))
        with isolated_eval(self.model):
            head.run(inputs)
            return head.readout()

    def _inputs(self, context: TokenIds, answer: TokenIds) -> dict[str, object]:
        """Return the inputs of a plain pass whose last positions predict the answer."""
        kept = {"logits_to_keep": len(answer)} if "logits_to_keep" in self._arguments else {}
        return {"input_ids": torch.tensor([context + answer[:-1]]), "use_cache": False, **kept}

    def _plain(self, query: TokenQuery) -> Scores:
        """Score by a pass over each whole sequence, with no cache, mask or padding.

        A model that padding disturbs may be looking ahead, so it gets a pass for each token.
        """
        rows: dict[TokenIds, tuple[Tensor, Tensor]] = {}
        stepwise = [(*stem, following[0]) for stem, following in query.stems.items()]
        for answer in sorted(query.answers, key=len, reverse=True) if self.batches else stepwise:
            if answer[:-1] not in rows:
                output, features = self._forward(self._inputs(query.context, answer), lambda x: x)
                for end in range(len(answer)):
                    place = end - len(answer)  # From the end, since an adapter may add tokens.
                    rows.setdefault(answer[:end], (output.logits[0, place], features[0, place]))
        logits, features = map(torch.stack, zip(*map(rows.__getitem__, query.stems), strict=True))
        return _read(query, logits.float().log_softmax(-1), features.float().cpu())

    def _by_shortcuts(
        self, queries: Sequence[TokenQuery], advance: Callable[[int], None]
    ) -> dict[TokenQuery, Scores]:
        # The last token of a context predicts the answer, so it is never left in the cache.
        skip = shared_length([query.context[:-1] for query in queries]) if self.shares else 0
        found: dict[TokenQuery, Scores] = {}
        for batch in self._batches(queries, skip):
            inputs, places = self._lay_out(batch, skip)
            # The output layer, which is half a small model's work, sees only these places.
            output, features = self._forward(inputs, partial(_at_places, places))
            sizes = [len(query.stems) for query in batch]
            log_probs = output.logits[0].float().log_softmax(-1).split(sizes)
            scores = map(_read, batch, log_probs, features[0].float().cpu().split(sizes))
            found.update(zip(batch, scores, strict=True))
            advance(len(batch))
        return found

    def _batches(self, queries: Sequence[TokenQuery], skip: int) -> Iterator[list[TokenQuery]]:
        """Yield the longest first, so that a lack of memory shows at once."""
        batch: list[TokenQuery] = []
        used = 0
        for query in sorted(queries, key=lambda query: -query.length):
            size, room = self._size(query, skip)
            if batch and (used + size > room or len(batch) == self._batch_size):
                yield batch
                batch = []
                used = 0
            batch.append(query)
            used += size
        yield batch

    def _size(self, query: TokenQuery, skip: int) -> tuple[int, int]:
        """Return the tokens that a query adds to a batch, and those that such a batch holds."""
        size = layouts.tree_size(query, skip)
        if self.packs and size <= self._reach - skip:
            return size, min(self._budget, self._reach - skip)
        return query.length * len(query.stems), 4 * self._budget

    def _lay_out(self, batch: Sequence[TokenQuery], skip: int) -> tuple[dict[str, object], Tensor]:
        """Return the model's inputs, and each stem's row and column, counted from the last."""
        if self.packs and skip + sum(layouts.tree_size(q, skip) for q in batch) <= self._reach:
            layout = layouts.packed(batch, skip, self.model.dtype)
        else:
            layout = layouts.padded(batch, skip)
        rows, width = layout.inputs["input_ids"].shape
        inputs: dict[str, object] = {**layout.inputs, "use_cache": skip > 0}
        if skip:
            prefix = self._prefix_of(batch[0].context[:skip])
            inputs[self._cache_name] = prefix.repeated(rows).cache
        return inputs, layout.places - torch.tensor([0, width])

    def _prefix_of(self, tokens: TokenIds) -> Prefix:
        """Return the prefix of one row of tokens. The last one is kept for the next batch."""
        if self._last_prefix is None or self._last_prefix[0] != tokens:
            self._last_prefix = None  # Freed before the next is made.
            self._last_prefix = (tokens, self._read_on(torch.tensor([tokens]), None)[1])
        return self._last_prefix[1]

    def _read_on(self, tokens: Tensor, prefix: Prefix | None) -> tuple[Tensor, Prefix]:
        inputs: dict[str, object] = {"input_ids": tokens, "use_cache": True}
        if prefix:
            inputs[self._cache_name] = prefix.cache
        output, _ = self._forward(inputs, lambda hidden: hidden[:, -1:])
        return output.logits[:, -1], Prefix(getattr(output, self._cache_name))

    def _forward(
        self, inputs: Mapping[str, object], select: Callable[..., Tensor]
    ) -> tuple[Any, Tensor]:
        """Return the output, and what `select` made of the output layer's input."""
        with tapped(self.head, select) as seen, _explained_memory(self.device):
            output = self.model(**self._moved(inputs))
        return output, seen[-1]

    def _moved(self, inputs: Mapping[str, object]) -> dict[str, object]:
        return {k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}

    def _try_shortcuts(self, vocabulary: int) -> None:
        # From the middle of the vocabulary. Untrained tokens, at its ends, magnify rounding.
        ids = tuple((vocabulary // 4 + index) % vocabulary for index in range(14))
        answers = (ids[9:10], ids[10:12], ids[12:14])
        trial = [TokenQuery(ids[:3] + rest, answers) for rest in (ids[3:7], ids[7:9], ids[4:5])]
        with isolated_eval(self.model), uncompiled():
            try:
                expected = Scores.join([self._plain(query) for query in trial])
            except (UserError, MemoryError):
                raise
            except Exception as error:  # Each model and adapter raises a kind of its own.
                raise UserError(
                    f"{type(self.model).__name__} cannot be run on tokens alone "
                    f"({type(error).__name__}: {str(error).partition(chr(10))[0]}). "
                    "Use a model for which model(input_ids) gives logits from its output layer."
                ) from error
            self._finite(expected)
            while self.batches:
                with suppress(Exception):  # Each architecture refuses in a way of its own.
                    found = self._by_shortcuts(trial, lambda _: None)
                    if self._agree(Scores.join([found[q] for q in trial]).log_probs, expected):
                        return
                self._give_up_one()

    def _still_agrees(self, found: Mapping[TokenQuery, Scores]) -> bool:
        """A few tokens show nothing of what a model does with many, so the longest is checked."""
        query = max(found, key=self.length)
        if self.length(query) <= _RECHECK * self._checked:
            return True
        answer = max(query.answers, key=len)
        expected = self._plain(TokenQuery(query.context, (answer,)))
        if not self._agree(found[query].log_probs[:, query.answers.index(answer)], expected):
            return False
        self._checked = self.length(query)
        return True

    def _agree(self, found: Tensor, expected: Scores) -> bool:
        rounding = 2e-4 if self.model.dtype.itemsize >= 4 else 3e-2
        tolerance = rounding * expected.log_probs.abs().max().clamp(min=10)
        return bool((found - expected.log_probs).abs().max() < tolerance)

    def _give_up_one(self) -> None:
        if self.packs:
            self.packs = False
        elif self.shares:
            self.shares = False
        else:
            self.batches = False

    def _finite(self, scores: Scores) -> Scores:
        if not scores.log_probs.isfinite().all():
            raise UserError(
                f"The model gives NaN or infinite log-probabilities in {self.model.dtype}. "
                "Use --dtype float32, and if that fails too, check its weights."
            )
        return scores


class Seq2SeqScorer(Scorer):
    """For an encoder-decoder, whose decoder writes the answer.

    An encoder reads both ways, so examples cannot be cached. `shares` here means that a query's
    answers share one pass of the encoder.
    """

    def length(self, query: TokenQuery) -> int:
        return len(query.context)

    def _inputs(self, context: TokenIds, answer: TokenIds) -> dict[str, object]:
        return {"input_ids": torch.tensor([context]), "labels": torch.tensor([answer])}

    def _size(self, query: TokenQuery, skip: int) -> tuple[int, int]:
        return query.length * (1 if self.shares else len(query.answers)), 4 * self._budget

    def _lay_out(self, batch: Sequence[TokenQuery], skip: int) -> tuple[dict[str, object], Tensor]:
        start = (self._start,)
        written = layouts.padded([TokenQuery(start, query.answers) for query in batch], skip=0)
        counts = torch.tensor([len(layouts.branches(query)[0]) for query in batch])
        owners = torch.arange(len(batch)).repeat_interleave(counts)
        tokens, mask = layouts.stacked([query.context for query in batch])
        decoded = written.inputs["input_ids"]
        inputs = {"attention_mask": mask[owners], "decoder_input_ids": decoded, "use_cache": False}
        if self.shares:
            with _explained_memory(self.device):
                read = self.model.get_encoder()(
                    input_ids=tokens.to(self.device), attention_mask=mask.to(self.device)
                )
            inputs["encoder_outputs"] = (read[0][owners],)
        else:
            inputs["input_ids"] = tokens[owners]
        return inputs, written.places - torch.tensor([0, decoded.shape[1]])

    @property
    def _start(self) -> int:
        return self.model.generation_config.decoder_start_token_id


@contextmanager
def _explained_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{device} is out of memory. Lower --batch-size, or use --dtype bfloat16, fewer "
            "examples or a smaller model."
        ) from error


def _rescaling_length(config: Any) -> int:
    """Past this length LongRoPE gives every position another angle, the first ones too.

    So a cache made from a shorter prefix is wrong there, and so is a shorter query in the batch.
    """
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    key = "original_max_position_embeddings"
    by_layer = [settings for settings in (rope, *rope.values()) if isinstance(settings, dict)]
    long_rope = [settings for settings in by_layer if "long_factor" in settings]
    lengths = [settings.get(key) or getattr(config, key) for settings in long_rope]
    return min(lengths, default=UNLIMITED)


def _at_places(
    places: Int[Tensor, "stems 2"], hidden: Float[Tensor, "rows length d"]
) -> Float[Tensor, "1 stems d"]:
    rows, columns = places.T
    return hidden[rows, columns][None]


def _sizes(config: Any, names: Sequence[str]) -> list[int]:
    values = (getattr(config, name, None) for name in names)
    return [value for value in values if isinstance(value, int) and value > 0]


def _read(
    query: TokenQuery,
    log_probs: Float[Tensor, "stems vocabulary"],
    features: Float[Tensor, "stems d"],
) -> Scores:
    """Add up each answer's tokens, from the distribution that follows each stem."""
    row = {stem: index for index, stem in enumerate(query.stems)}
    rows = [row[answer[:end]] for answer in query.answers for end in range(len(answer))]
    tokens = [token for answer in query.answers for token in answer]
    lengths = [len(answer) for answer in query.answers]
    terms = log_probs[rows, tokens].cpu()
    best = terms == log_probs.amax(-1).cpu()[rows]
    likeliest, opening = log_probs[row[()]].max(-1)
    return Scores(
        torch.stack([part.sum() for part in terms.split(lengths)])[None],
        torch.ones(1, len(lengths), dtype=torch.bool),
        torch.stack([part.all() for part in best.split(lengths)])[None],
        features[[row[stem] for stem in query.forks]],
        openings=(int(opening) if likeliest > LIKELY else -1,),
    )
