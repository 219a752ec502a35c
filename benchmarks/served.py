"""Do answers through a server equal the local model's?

    python benchmarks/served.py [MODEL]

The model, SmolLM2-135M-Instruct by default, stands behind a mock of each server on loopback. Rows
are labelled with 30 sets of labels, and each served answer agrees with the local one, is unsure,
or differs silently. The exit status is 1 if any differs, or if a bound is under the true score.
"""

import random
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from iclscope.errors import UserError
from iclscope.llm.local import LocalModel
from iclscope.llm.models import load
from iclscope.llm.spec import ModelSpec, open_model
from iclscope.llm.templates import DEFAULT, Prompter, Template
from tests.llm.engines import Network
from tests.llm.servers import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTES = [(kind, False) for kind in ("vllm", "sglang", "llama.cpp")] + [
    (kind, True)
    for kind in ("vllm", "sglang", "llama.cpp", "ollama", "tgi", "openai-chat", "azure")
]
ROWS, SHOTS = 6, 6  # For each set of labels. The last row is asked with no examples.
ROUNDING = 0.01  # Nats.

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


def main(name=MODEL):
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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
