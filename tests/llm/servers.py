"""Mocks on loopback of OpenAI-compatible servers, with the limits and shapes in their sources."""

import json
import math
import random
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.llm.engines import MadeUp

STANDARD = {"model", "messages", "prompt", "logprobs", "top_logprobs", "temperature", "top_p"}
STANDARD |= {"max_tokens", "max_completion_tokens", "logit_bias", "presence_penalty"}
STANDARD |= {"n", "seed", "stop"}
ANY = 10**9
ECHOED = 12  # Tokens at the end of an echo that get their true log-probabilities.


@dataclass(frozen=True)
class Shape:
    """`completions` and `chat` are the most tokens listed: 0 for no list, and None for no route."""

    completions: int | None
    chat: int | None
    strict: bool = False  # It rejects an option that OpenAI lacks.
    echo: bool = False
    prefill: str | None = None  # It continues a last assistant turn "always", or "on request".
    part: str = "replaced"  # How it shows part of a character.
    gives_bytes: bool = True
    lists_drawn: bool = False  # It lists the token that it draws, even from outside the top.
    lists_end: bool = True  # It gives a list where it ends its reply.
    scales: bool = False  # It lists probabilities after the temperature and any penalty.
    penalty: float = 1.0  # The repetition penalty of a request that sets none.
    drops_spaces: bool = False
    cuts: bool = False  # It drops the oldest turns of a long prompt, and says nothing.
    thinks: bool = False
    filters: bool = False
    window: int = 1024
    refuses: tuple[str, ...] = ()  # Options that it rejects, with the status `refusal`.
    refusal: int = 400
    ignores: tuple[str, ...] = ()
    most_choices: int = ANY
    copies_choices: bool = False  # The choices of one request share a seed.
    reasoning: str | None = None  # Where a sampled reply's thinking is: a key of `with_thought`.
    thought: int = 300  # The tokens that it thinks for.


OPENAI = Shape(None, 20, strict=True, part="escaped", lists_end=False)
SHAPES = {
    "openai": replace(OPENAI, completions=5, lists_drawn=True),
    "openai-chat": OPENAI,
    "azure": replace(OPENAI, filters=True),
    "vllm": Shape(20, 20, echo=True, prefill="on request", lists_drawn=True),
    "sglang": Shape(ANY, ANY, echo=True, prefill="on request", part="latin-1", scales=True),
    "llama.cpp": Shape(ANY, ANY, prefill="always", part="dropped"),
    "ollama": Shape(0, 20, prefill="always", lists_end=False, cuts=True, thinks=True),
    "tgi": Shape(0, 5, prefill="always", gives_bytes=False, scales=True),
    "openai-reasoning": replace(
        OPENAI,
        refuses=("logprobs", "max_tokens", "top_p", "stop"),
        most_choices=8,
        reasoning="unseen",
        window=100_000,
    ),
    "anthropic": Shape(None, 0, ignores=("seed",), most_choices=1, window=100_000),
    "deepseek": Shape(None, 0, ignores=("n", "seed"), reasoning="field", window=100_000),
    "no-logprobs": Shape(0, None),
}


class RefusedError(Exception):
    def __init__(self, message, status=400, code=None):
        self.reply = status, {"error": {"message": message, "code": code}}


def with_thought(style, thought, answer):
    """A chat's message. `answer` is None if the reply was cut off while it thought."""
    closed = "" if answer is None else f"</think>\n\n{answer}"
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
    final = (
        "" if answer is None else f"<|end|><|start|>assistant<|channel|>final<|message|>{answer}"
    )
    return {
        None: {"content": answer},
        "unseen": {"content": answer or ""},
        "field": {"content": answer, "reasoning_content": thought},
        "tags": {"content": f"<think>{thought}{closed}"},
        "closing tag": {"content": thought + closed},
        "parts": {"content": parts + ([{"type": "text", "text": answer}] if answer else [])},
        "channels": {"content": f"<|channel|>analysis<|message|>{thought}{final}"},
    }[style]


class Likeliest(random.Random):
    """The generator at temperature 0: whatever it draws from, it takes the first."""

    def random(self):
        return 0.0


class Mock:
    """Answers one request as a server of its kind would."""

    def __init__(self, kind, shape, engine):
        self.kind, self.shape, self.engine = kind, shape, engine
        self.random = random.Random(0)
        self.speak = self.sampled_text

    def answer(self, path, body):
        try:
            if path == "/tokenize" and self.kind == "llama.cpp":
                tokens = self.engine.tokenize(body["content"])
                listed = [{"id": self.engine.number(t), "piece": list(t)} for t in tokens]
                return 200, {"tokens": listed}
            return 200, self.complete(path, body)
        except RefusedError as error:
            return error.reply

    def complete(self, path, body):
        shape, chat = self.shape, path == "/v1/chat/completions"
        limit = shape.chat if chat else shape.completions if path == "/v1/completions" else None
        if limit is None:
            raise RefusedError("This is a chat model.", 404)
        top = body.get("top_logprobs" if chat else "logprobs", 0)
        self.validate(body, top, limit)
        prompt = self.read(body)
        if not (top and limit):
            return self.sample(prompt, {k: v for k, v in body.items() if k not in shape.ignores})
        steps = self.write(prompt, body, top)
        if not steps:
            logprobs = None
        elif chat or self.kind == "llama.cpp":
            logprobs = {"content": [self.chat_position(*step) for step in steps]}
        else:
            echoed = prompt if body.get("echo") and shape.echo else []
            logprobs = self.text_positions(echoed, steps)
        reply = {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": len(prompt)}}
        return reply | ({"timings": {}} if self.kind == "llama.cpp" else {})

    def validate(self, body, top, limit):
        if self.shape.strict and (unknown := body.keys() - STANDARD):
            raise RefusedError(f"Unrecognized request argument supplied: {min(unknown)}")
        for name in set(self.shape.refuses) & body.keys():
            raise RefusedError(f"Unsupported parameter: '{name}'", self.shape.refusal)
        if body.get("n", 1) > self.shape.most_choices and "n" not in self.shape.ignores:
            raise RefusedError(f"n must be at most {self.shape.most_choices}")
        if limit and top > limit:
            raise RefusedError(f"logprobs must be at most {limit}")
        if self.kind == "tgi" and not 0 < body.get("top_p", 0.5) < 1:
            raise RefusedError("Input validation error: `top_p` must be > 0.0 and < 1.0", 422)
        if self.shape.filters and "FILTERED" in json.dumps(body):
            raise RefusedError("The response was filtered.", code="content_filter")

    def read(self, body):
        """The tokens that the model is given."""
        shape, engine = self.shape, self.engine
        if "messages" in body:
            messages, reply = body["messages"], ""
            asked = shape.prefill == "on request" and body.get("continue_final_message")
            if messages[-1]["role"] == "assistant" and (asked or shape.prefill == "always"):
                messages, reply = messages[:-1], messages[-1]["content"]
            tokens = engine.tokenize(engine.chat(messages, reply))
            while shape.cuts and len(tokens) > shape.window and len(messages) > 1:
                messages = messages[1:]
                tokens = engine.tokenize(engine.chat(messages, reply))
        elif isinstance(body["prompt"], list):
            text, *numbers = body["prompt"]
            tokens = engine.tokenize(text) + [engine.tokens[number] for number in numbers]
        else:
            tokens = engine.tokenize(body["prompt"])
        if len(tokens) <= shape.window:
            return tokens
        if shape.cuts:
            return tokens[-shape.window // 2 :]
        if self.kind == "tgi":
            raise RefusedError(f"`inputs` must have less than {shape.window} tokens.", 422)
        raise RefusedError(f"This model's maximum context length is {shape.window} tokens.")

    def sample(self, prompt, body):
        """Replies in words. `speak(text, generator)` gives each one's text, or its whole choice."""
        seed = body.get("seed", self.random.random())
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        if len(prompt) + (limit or 0) > self.shape.window and not self.shape.cuts:
            raise RefusedError(
                f"This model's maximum context length is {self.shape.window} tokens."
            )
        text = b"".join(prompt).decode(errors="replace")
        choices = []
        for index in range(body.get("n", 1)):
            generator = random.Random(f"{seed} {0 if self.shape.copies_choices else index}")
            spoken = self.speak(text, Likeliest() if body.get("temperature") == 0 else generator)
            is_choice = isinstance(spoken, dict)
            choices.append(spoken if is_choice else self.choice(spoken, body, limit or ANY))
        thought = min(self.shape.thought, limit or ANY) if self.shape.reasoning else 0
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(choices) * (thought + 1)}
        if self.shape.reasoning == "unseen":
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return {"choices": choices, "usage": usage}

    def sampled_text(self, text, generator):
        tokens, log_probs = zip(*self.engine.ranked(self.engine.tokenize(text), 100), strict=True)
        return generator.choices(tokens, list(map(math.exp, log_probs)))[0].decode()

    def choice(self, spoken, body, limit):
        if "messages" not in body:
            whole = spoken + "\n\nText: a positive or negative film" * 9
            for stop in body.get("stop", ()):
                whole = whole.partition(stop)[0]
            tokens = self.engine.tokenize(whole)
            ending = "length" if len(tokens) > limit else "stop"
            return {"text": b"".join(tokens[:limit]).decode(), "finish_reason": ending}
        room = limit - (self.shape.thought if self.shape.reasoning else 0)
        tokens = self.engine.tokenize(spoken.strip())
        answer = b"".join(tokens[:room]).decode() if room > 0 else None
        return {
            "message": with_thought(self.shape.reasoning, "It may be positive.", answer),
            "finish_reason": "length" if len(tokens) > room else "stop",
        }

    def write(self, prompt, body, top):
        """For each token of the reply: it and its log-probability, and the list there."""
        steps, tokens = [], list(prompt)
        for _ in range(body.get("max_tokens") or body["max_completion_tokens"]):
            ranked = self.distribution(tokens, body, max(top, 100))
            weights = [math.exp(p) for _, p in ranked]
            drawn = self.random.choices(ranked, weights)[0] if body["temperature"] else ranked[0]
            if drawn[0] == self.engine.end and not self.shape.lists_end:
                break
            listed = ranked[:top]
            if self.shape.lists_drawn:
                listed = [drawn, *(pair for pair in listed if pair != drawn)]
            steps.append((drawn, listed[:top] if "messages" in body else listed))
            if drawn[0] == self.engine.end:
                break
            tokens.append(drawn[0])
        return steps

    def distribution(self, tokens, body, top):
        if self.shape.thinks and body.get("reasoning_effort") != "none":
            return [(b"<think>", -1e-4), (b"Okay", -10.0)]
        ranked = self.engine.ranked(tokens, top)
        penalty = body.get("repetition_penalty", self.shape.penalty)
        if self.kind == "tgi" and "presence_penalty" in body:
            penalty = body["presence_penalty"] + 2
        if not self.shape.scales or (penalty, body["temperature"] or 1) == (1, 1):
            return ranked
        logits = [(t, (p + 20) / (penalty if t in tokens else 1)) for t, p in ranked]
        logits = [(t, logit / (body["temperature"] or 1)) for t, logit in logits]
        total = math.log(sum(math.exp(logit) for _, logit in logits))
        return sorted(((t, logit - total) for t, logit in logits), key=lambda pair: -pair[1])

    def text(self, token):
        token = token.removeprefix(b" ") if self.shape.drops_spaces else token
        try:
            return token.decode()
        except UnicodeDecodeError:
            errors = {"escaped": "backslashreplace", "dropped": "ignore", "replaced": "replace"}
            if self.shape.part == "latin-1":
                return token.decode("latin-1")
            return token.decode(errors=errors[self.shape.part])

    def chat_position(self, drawn, listed):
        def entry(token, log_prob):
            shown = {"token": self.text(token), "logprob": log_prob}
            if self.shape.gives_bytes:
                lossy = self.shape.part == "replaced" or self.shape.drops_spaces
                shown["bytes"] = list(self.text(token).encode() if lossy else token)
            return shown | ({"id": self.engine.number(token)} if self.kind == "llama.cpp" else {})

        return entry(*drawn) | {"top_logprobs": [entry(*pair) for pair in listed]}

    def text_positions(self, echoed, steps):
        ends = range(len(echoed) - 1, max(0, len(echoed) - ECHOED), -1)
        own = {end: self.engine.log_prob(echoed[:end], echoed[end]) for end in ends}
        written = [(token, own.get(n)) for n, token in enumerate(echoed)] + [s[0] for s in steps]
        tops = [{self.text(token): p for token, p in listed} for _, listed in steps]
        return {
            "tokens": [self.text(token) for token, _ in written],
            "token_logprobs": [p for _, p in written],
            "top_logprobs": [None] * len(echoed) + tops,
        }


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.keys.add(self.headers["Authorization"])
            server.count += 1
            fault = server.fault(server.count, body)
            if not fault:
                status, reply = server.mock.answer(self.path, body)
                server.paid += [json.dumps(body, sort_keys=True)] * (status == 200)
        if not fault:
            self.send(status, reply)
        elif isinstance(fault, tuple):
            self.send(*fault)
        else:
            self.close_connection = True
            {"drop": lambda: None, "hang": self.hang, "trickle": self.trickle}[fault]()

    def hang(self):
        self.server.closing.wait(5)

    def trickle(self):
        """A reply that never ends, though a byte of it comes every moment."""
        self.send_response(200)
        self.end_headers()
        while not self.server.closing.is_set():
            self.wfile.write(b" ")
            time.sleep(0.02)

    def send(self, status, reply, headers=()):
        content = json.dumps(reply).encode()
        self.send_response(status)
        sent = {"Content-Type": "application/json", "retry-after-ms": 1, **dict(headers)}
        for name, value in (sent | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """Set `fault(number, body)` to answer a request otherwise. `paid` lists those answered."""

    request_queue_size = 64

    def __init__(self, mock):
        super().__init__(("127.0.0.1", 0), Handler)
        self.mock, self.url = mock, f"http://127.0.0.1:{self.server_port}/v1"
        self.fault = lambda *_: None
        self.count, self.paid, self.keys = 0, [], set()
        self.lock, self.closing = threading.Lock(), threading.Event()

    @property
    def model(self):
        return self.mock.engine.model

    @model.setter
    def model(self, model):
        self.mock.engine.model = model

    def handle_error(self, *_):
        pass


@contextmanager
def serving(kind, engine=None, **changes):
    """A server of one of `SHAPES`, with any `changes` to that shape."""
    mock = Mock(kind, replace(SHAPES[kind], **changes), engine or MadeUp())
    with MockServer(mock) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
