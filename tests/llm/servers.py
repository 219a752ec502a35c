"""Stand-ins on loopback for OpenAI-compatible servers, with the limits and shapes in their docs.

All serve one made-up model, whose probabilities a test can work out for itself.
"""

import json
import math
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FILLERS = [f" w{index}" for index in range(40)]
LIMITS = {  # The most tokens that each route lists. None leaves them out.
    "openai": {"completions": 5, "chat": 20},
    "openai-chat": {"chat": 20},
    "vllm": {"completions": 20, "chat": 20},
    "sglang": {"completions": 10**6, "chat": 10**6},
    "ollama": {"completions": None, "chat": 20},
    "reasoning": {"chat": None},
}
ECHOES = ("vllm", "sglang")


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


def transcript(messages):
    return "\n".join(message["content"] for message in messages)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.keys.add(self.headers["Authorization"])
            server.count += 1
            fault = server.fault(server.count, body)
        if fault == "drop":
            self.close_connection = True
        elif fault == "hang":
            self.close_connection = True
            server.closing.wait(5)
        elif fault:
            self.send(*fault)
        else:
            status, reply = self.complete(body)
            server.paid += [json.dumps(body, sort_keys=True)] * (status == 200)
            self.send(status, reply)

    def complete(self, body):
        kind, route = self.server.kind, self.path.split("/")[2]
        if route not in LIMITS[kind]:
            return 404, {"error": {"message": "This is a chat model."}}
        limit, chat = LIMITS[kind][route], route == "chat"
        top = body["top_logprobs" if chat else "logprobs"]
        if kind.startswith("openai") and "chat_template_kwargs" in body:
            return 400, {"error": {"message": "Unrecognized request argument"}}
        if limit and top > limit:
            return 400, {"error": {"message": f"logprobs must be at most {limit}"}}
        text = transcript(body["messages"]) if chat else body["prompt"]
        if len(text) > 5000:
            return 400, {"error": {"message": "This model's maximum context length is 1024"}}
        ranked = sorted(self.server.model(text).items(), key=lambda pair: -pair[1])[:top]
        if limit is None:
            logprobs = None
        elif chat:
            unlikely = -9999 if kind.startswith("openai") else None
            listed = [{"token": t.strip(), "logprob": p} for t, p in ranked]
            listed[-1]["logprob"] = unlikely or listed[-1]["logprob"]
            logprobs = {"content": [{**listed[0], "top_logprobs": listed}]}
        elif body.get("echo") and kind in ECHOES:
            tokens = re.findall(r"\s*[^\s,]+|,|\s+", text)
            own = [self.server.model("".join(tokens[:-n])).get(tokens[-n], -20) for n in (2, 1)]
            scores = [None, *[-20] * (len(tokens) - 3), *own, ranked[0][1]]
            logprobs = {"tokens": [*tokens, ranked[0][0]], "token_logprobs": scores}
        else:
            logprobs = {"tokens": [ranked[0][0]], "top_logprobs": [dict(ranked)]}
        return 200, {
            "choices": [{"logprobs": logprobs}],
            "usage": {"prompt_tokens": len(text) // 4},
        }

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


@contextmanager
def serving(kind):
    """Set `fault(number, body)` to answer a request otherwise. `paid` lists those answered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.kind, server.url = kind, f"http://127.0.0.1:{server.server_port}/v1"
        server.model, server.fault, server.handle_error = (
            distribution,
            lambda *_: None,
            lambda *_: 0,
        )
        server.count, server.paid, server.keys = 0, [], set()
        server.lock, server.closing = threading.Lock(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
