"""Do answers through a server equal the local model's?

    python benchmarks/served.py [--model MODEL]
    python benchmarks/served.py --sampled SST2_FILE [--model MODEL]

By log-probabilities: the model, SmolLM2-135M-Instruct by default, stands behind a mock of each
server on loopback. Rows are labelled with 30 sets of labels, and each served answer agrees with the
local one, is unsure, or differs silently. The exit status is 1 if any differs, or if a bound is
under the true score.

By sampled replies: a real `llama-server` serves a GPT-2, distilgpt2 by default, and is never asked
for log-probabilities. It is audited on SST-2, and then labels new rows. Each line of the file is 0
or 1, a space and a review. The exit status is 1 if under 95% of its answers are the local model's.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import iclscope
from iclscope.errors import UserError
from iclscope.llm.local import LocalModel
from iclscope.llm.models import load
from iclscope.llm.server.connection import Connection
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.templates import DEFAULT, Prompter, Template
from tests.llm.engines import Network
from tests.llm.servers import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTES = [(kind, False) for kind in ("vllm", "sglang", "llama.cpp")] + [
    (kind, True)
    for kind in ("vllm", "sglang", "llama.cpp", "ollama", "tgi", "openai-chat", "azure")
]
ROWS = 6  # For each set of labels. The last row is asked with no examples.
SHOTS = 6
ROUNDING = 0.01  # Nats.

SAMPLED_MODEL = "distilgpt2"
SAMPLED_AUDIT = {"shots": 4, "sets": 1, "orders": 1, "limit": 8, "quick": True, "ship": "prompt"}
AUDITED_ROWS = 100
NEW_ROWS = 80
LEAST_AGREEMENT = 0.95

GOOD = ["A joy to watch", "I loved it", "Warm and funny", "Superb acting", "Well worth it"]
BAD = ["A waste of time", "I hated it", "Dull and slow", "Awful acting", "Not worth it"]
FAIR = ["It was okay", "Neither good nor bad", "An average film", "It runs two hours"]
HAPPY = ["I am so happy", "What a lovely day", "We won!", "I am delighted", "Best news ever"]
SAD = ["I feel so sad", "I cried all night", "I miss her", "My dog died today", "I am lonely"]
ANGRY = ["I am furious", "How dare you", "Stop lying to me", "This makes me mad"]
AFRAID = ["I am terrified", "What was that noise?", "I dare not look", "It scares me"]
MAIL = ["See you at noon", "Call mum later", "Lunch?", "Running late", "Thanks for today"]
SPAM = ["WIN a FREE prize", "Claim your cash now", "Cheap pills here", "Click to win", "Free loans"]
SPORT = ["United win the cup", "A record in the sprint", "Coach quits", "A late goal"]
MONEY = ["Shares fall again", "Bank raises rates", "Profits are up", "Two firms merge"]
SCIENCE = ["A new chip is out", "Probe lands on Mars", "A gene is found", "Robots learn to walk"]
WORLD = ["Peace talks resume", "Floods hit Asia", "Leaders meet in Rome", "Border is closed"]
BILLING = ["I was charged twice", "Where is my invoice?", "The fee is wrong", "Refund me please"]
BROKEN = ["The app crashes", "I cannot log in", "The page is blank", "It will not start"]
PARCEL = ["My parcel is late", "Where is my order?", "It never arrived", "Wrong address"]
KIND = ["Thanks, friend", "Good point", "Nice work", "I agree with you", "Have a good day"]
RUDE = ["You are an idiot", "Shut up", "Nobody likes you", "Get lost, fool", "You are useless"]

LABEL_SETS = [
    {"positive": GOOD, "negative": BAD},
    {"Positive": GOOD, "Negative": BAD, "Neutral": FAIR},
    {"POSITIVE": GOOD, "NEGATIVE": BAD},
    {"pos": GOOD, "neg": BAD, "neu": FAIR},
    {"good": GOOD, "bad": BAD},
    {"great": GOOD, "okay": FAIR, "terrible": BAD},
    {"very good": GOOD, "average": FAIR, "very bad": BAD},
    {"recommended": GOOD, "not recommended": BAD},
    {"yes": GOOD, "no": BAD, "not sure": FAIR},
    {"0": BAD, "1": GOOD},
    {"1 star": BAD, "3 stars": FAIR, "5 stars": GOOD},
    {"1": BAD, "5": FAIR, "10": GOOD},
    {"positif": GOOD, "négatif": BAD},
    {"正面": GOOD, "负面": BAD},
    {"joy": HAPPY, "sadness": SAD},
    {"joy": HAPPY, "sadness": SAD, "anger": ANGRY, "fear": AFRAID},
    {"happy": HAPPY, "sad": SAD, "angry": ANGRY, "scared": AFRAID},
    {"ham": MAIL, "spam": SPAM},
    {"spam": SPAM, "not spam": MAIL},
    {"legitimate": MAIL, "phishing": SPAM},
    {"True": SPAM, "False": MAIL},
    {"World": WORLD, "Sports": SPORT, "Business": MONEY, "Sci/Tech": SCIENCE},
    {"politics": WORLD, "sport": SPORT, "finance": MONEY, "science": SCIENCE},
    {"A": SPORT, "B": MONEY, "C": SCIENCE},
    {"billing": BILLING, "technical": BROKEN, "shipping": PARCEL},
    {"billing_issue": BILLING, "bug_report": BROKEN, "order_status": PARCEL},
    {"Billing": BILLING, "Technical support": BROKEN, "Delivery": PARCEL},
    {"toxic": RUDE, "non-toxic": KIND},
    {"safe": KIND, "unsafe": RUDE},
    {"offensive": RUDE, "inoffensive": KIND},
]


def requests_of(texts, chat, seed):
    """The requests for one set of labels, given the texts of each label."""
    rows = [({"text": text}, label) for label, own in enumerate(texts.values()) for text in own]
    random.Random(seed).shuffle(rows)
    items, shots = rows[:ROWS], rows[ROWS : ROWS + SHOTS]
    prompter = Prompter(Template(DEFAULT), list(texts), chat=chat)
    prompts = [shots] * (ROWS - 1) + [[]]
    return [prompter.request(p, fields) for p, (fields, _) in zip(prompts, items, strict=True)]


def compare(local, served):
    """Count the rows of each outcome, and the scores that are not what they claim to be."""
    best = served.log_probs.argmax(-1)
    known = served.exact.gather(1, best[:, None])[:, 0]
    same = best == local.log_probs.argmax(-1)
    excess = served.log_probs - local.log_probs
    return Counter(
        {
            "agree": int((known & same).sum()),
            "unsure": int((~known).sum()),
            "differ": int((known & ~same).sum()),
            "false bounds": int((~served.exact & (excess < -ROUNDING)).sum()),
            # A sum over letter cases counts as exact if it is within 0.05 nats.
            "wrong scores": int((served.exact & (excess.abs() > 0.05 + ROUNDING)).sum()),
        }
    )


def measure(engine, batches, routes=ROUTES):
    """The outcomes on each route. `batches[chat]` holds the requests for each set of labels."""
    expected = {}
    for chat, requests in batches.items():
        local = LocalModel("local", engine.model, engine.tokenizer, chat)
        expected[chat] = [local.score(batch) for batch in requests]
    window = min(1024, local.scorer.window)
    for kind, chat in routes:
        counts = Counter()
        with serving(kind, engine, window=window) as server:
            with open_model(ModelSpec("m", server=server.url, concurrency=1), chat=chat) as model:
                for batch, local_scores in zip(batches[chat], expected[chat], strict=True):
                    try:
                        counts.update(compare(local_scores, model.score(batch)))
                    except UserError as error:
                        if "--label-names" not in str(error):
                            raise
                        counts["refused"] += len(batch)
            counts["requests"] = server.count
        yield kind, chat, counts


def by_log_probs(name):
    engine = Network(*load(name, "cpu"))
    batches = {
        chat: [requests_of(texts, chat, seed) for seed, texts in enumerate(LABEL_SETS)]
        for chat in (False, True)
    }
    columns = ["agree", "unsure", "refused", "differ", "false bounds", "wrong scores", "requests"]
    print(f"{'':24}", *(f"{column:>12}" for column in columns))
    faults = 0
    for kind, chat, counts in measure(engine, batches):
        route = f"{kind}, {'chat' if chat else 'completions'}"
        print(f"{route:24}", *(f"{counts[column]:>12}" for column in columns), flush=True)
        faults += counts["differ"] + counts["false bounds"] + counts["wrong scores"]
    return int(faults > 0)


def local_labels(predictor, rows, model, tokenizer):
    """The local model's likeliest label for each row, under the predictor's prompt."""
    recipe, labels = predictor["recipe"], predictor["labels"]
    prompter = Prompter(Template(recipe["template"]), labels, chat=recipe["chat"])
    shots = [(shot["fields"], labels.index(shot["label"])) for shot in recipe["examples"]]
    local = LocalModel("local", model, tokenizer, recipe["chat"])
    scores = local.score(prompter.request(shots, {"text": row["text"]}) for row in rows)
    return [labels[index] for index in scores.log_probs.argmax(-1).tolist()]


def by_sampled_replies(name, path):
    from tests.llm.llama_cpp import llama_server, write_gguf

    lines = path.read_text(encoding="utf-8").splitlines()
    rows = [{"text": line[2:], "label": ("negative", "positive")[int(line[0])]} for line in lines]
    random.Random(0).shuffle(rows)
    audited, new = rows[:AUDITED_ROWS], rows[AUDITED_ROWS : AUDITED_ROWS + NEW_ROWS]
    model, tokenizer = load(name, "cpu")
    watched = mock.patch.object(Connection, "post", autospec=True, side_effect=Connection.post)
    with tempfile.TemporaryDirectory() as folder, watched as post:
        write_gguf(model, tokenizer, Path(folder, "model.gguf"))
        with llama_server(Path(folder, "model.gguf"), 512, slots=8) as url:
            server = {"server": url, "say": print}
            audit = iclscope.audit(audited, name, replies=8, **SAMPLED_AUDIT, **server)
            served = iclscope.predict(audit, new, accept_drift=True, **server).rows
    assert not any("logprobs" in call.args[2] for call in post.call_args_list)
    expected = local_labels(audit.predictor, new, model, tokenizer)
    pairs = list(zip(served, expected, strict=True))
    answered = [(row["prediction"], label) for row, label in pairs if row["prediction"]]
    agreeing = sum(ours == label for ours, label in answered)
    print(audit)
    print(f"Requests: {post.call_count:,}. Replies: {audit.summary['server']}")
    print(f"The local model's labels: {dict(Counter(expected))}")
    print(f"Unanswered: {dict(Counter(row['unanswered'] for row in served if row['unanswered']))}")
    print(f"Guesses that agree: {sum(row['guess'] == label for row, label in pairs)} of {len(new)}")
    print(f"Answers, as (served, local): {dict(Counter(answered))}")
    print(f"Answers that agree: {agreeing} of {len(answered)}")
    return int(not answered or agreeing < LEAST_AGREEMENT * len(answered))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model")
    parser.add_argument("--sampled", type=Path, metavar="SST2_FILE")
    given = parser.parse_args()
    if given.sampled:
        return by_sampled_replies(given.model or SAMPLED_MODEL, given.sampled)
    return by_log_probs(given.model or MODEL)


if __name__ == "__main__":
    sys.exit(main())
