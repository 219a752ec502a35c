"""What stands behind a mock server: a made-up model, or a real one. Tokens are their bytes."""

import math
import random
import re
import zlib
from functools import lru_cache

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

FILLERS = [f" w{index}" for index in range(40)]


def distribution(text):
    """The next token's. Warm words favour " positive", and " very" is followed by good or bad."""
    noise, item = random.Random(text), text.rpartition("Text:")[2]
    warmth = len(re.findall("lovely|warm|funny|great", item)) - 1 + noise.gauss(0, 0.7)
    if text.endswith(" very"):
        logits = {" good": 5 + warmth, " bad": 5 - warmth}
    else:
        logits = {" positive": 5 + warmth, " negative": 5 - warmth, " very": 4, " rare": -8}
    logits |= {token: noise.uniform(-3, 0) for token in FILLERS}
    total = math.log(sum(map(math.exp, logits.values())))
    return {token: logit - total for token, logit in logits.items()}


def log_prob(text, answer):
    tokens = re.findall(r" \S+", answer)
    return sum(distribution(text + "".join(tokens[:n]))[t] for n, t in enumerate(tokens))


class MadeUp:
    """Its tokens are words and marks, and `model(text)` gives the next one's log-probabilities.

    A reply in a chat opens with `space`, as it does for Llama 2. A word in `pieces` is several
    tokens. A token may be bytes, for part of a character.
    """

    end = b"</s>"

    def __init__(self, model=distribution, space=" ", pieces=None):
        self.model, self.space, self.pieces = model, space, pieces or {}

    def tokenize(self, text):
        words = re.findall(r" ?\w+|\n+|.", text)
        return [_bytes(piece) for word in words for piece in self.pieces.get(word, [word])]

    def number(self, token):
        return zlib.crc32(token)

    def chat(self, messages, reply):
        turns = "\n".join(message["content"] for message in messages)
        opened = turns if self.space else f"{turns}\n"
        return opened + (self.space + reply if reply else "")

    def ranked(self, tokens, top):
        listed = self.model(b"".join(tokens).decode(errors="backslashreplace")).items()
        return [(_bytes(t), p) for t, p in sorted(listed, key=lambda pair: -pair[1])[:top]]

    def log_prob(self, tokens, token):
        return dict(self.ranked(tokens, None)).get(token, -20.0)


class Network:
    """A causal `transformers` model with a byte-level tokenizer. No position is computed twice."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer
        values = {character: byte for byte, character in bytes_to_unicode().items()}
        names = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        self.tokens = [bytes(values.get(character, 63) for character in name) for name in names]
        self.numbers = {token: number for number, token in enumerate(self.tokens)}
        self.end = self.tokens[tokenizer.eos_token_id]
        self.states = {}  # The output layer's input, by a hash of the tokens before it.
        self._cached, self._cache = (), None
        self._log_probs = lru_cache(256)(self._computed)

    def tokenize(self, text):
        return [self.tokens[n] for n in self.tokenizer.encode(text, add_special_tokens=False)]

    def number(self, token):
        return self.numbers[token]

    def chat(self, messages, reply):
        options = {"tokenize": False, "add_generation_prompt": True}
        return self.tokenizer.apply_chat_template(messages, **options) + reply

    def ranked(self, tokens, top):
        log_probs = self._log_probs(tuple(map(self.number, tokens)))[: len(self.tokens)]
        values, numbers = log_probs.topk(min(top, len(log_probs)))
        return [(self.tokens[n], p) for n, p in zip(numbers.tolist(), values.tolist(), strict=True)]

    def log_prob(self, tokens, token):
        return self._log_probs(tuple(map(self.number, tokens)))[self.number(token)].item()

    @torch.no_grad()
    def _computed(self, numbers):
        if hash(numbers) not in self.states:
            self._read(numbers)
        return self.model.get_output_embeddings()(self.states[hash(numbers)]).log_softmax(-1)

    def _read(self, numbers):
        """Reads on from what the last prompt shares with this one."""
        shared = 0
        while shared < min(len(numbers) - 1, len(self._cached)):
            if numbers[shared] != self._cached[shared]:
                break
            shared += 1
        if 0 < shared < len(self._cached):
            self._cache.crop(shared - len(self._cached))
        past = self._cache if shared else None
        output = self.model.base_model(torch.tensor([numbers[shared:]]), cache=past, use_cache=True)
        self._cached, self._cache = numbers, output.cache
        for end, state in enumerate(output.last_hidden_state[0], start=shared + 1):
            self.states[hash(numbers[:end])] = state


def _bytes(token):
    return token.encode() if isinstance(token, str) else token
