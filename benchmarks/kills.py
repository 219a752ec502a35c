"""Kill `run`, `sweep` and `audit` at random moments, and compare them with unbroken ones.

    python benchmarks/kills.py [run] [sweep] [audit] [--kills 50]

A command is started again after each SIGKILL until it finishes, and then begins in a new folder.
Commands are forked with their imports done, so that the kills land in the work. Linux only.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from iclscope.cli.app import main as iclscope
from iclscope.runs.checkpoints import load_checkpoint

TINY = (
    "grok device=cpu task.p=5 task.tasks=12 task.examples=6 model.width=16 model.heads=2 "
    "train.steps=120 train.batch_size=8 train.precision=float32 readings.every=4 "
    "readings.prompts=48 laplace.prompts=16 laplace.samples=8 ivon.samples=3"
)
RESULTS = ("metrics.jsonl", "probes/*.json", "step-00000120.safetensors", "*.parquet", "items.csv")
PRELOAD = ["torch._dynamo", "iclscope.sweeps.sweep", "iclscope.report.page"]
AUDIT_PRELOAD = ["iclscope.auditing.audit", "transformers.models.gpt2.modeling_gpt2"]


def command_for(name, home):
    if name == "run":
        return ["run", *TINY.split()]
    if name == "sweep":
        return ["sweep", *TINY.split(), "posterior=laplace,ivon", "--workers=1", "--no-reports"]
    return ["audit", *audit_inputs(home), "--shots=2", "--sets=3", "--orders=2", "--device=cpu"]


def audit_inputs(home):
    """Some reviews, and a small GPT-2 with random weights that reads bytes."""
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    rows = [f"review {n} was {word},{word}" for n in range(40) for word in ("good", "bad")]
    (home / "data.csv").write_text("\n".join(["text,label", *rows]))
    inner = ByteLevelBPETokenizer()
    inner.train_from_iterator(rows, vocab_size=300, special_tokens=["<e>"], show_progress=False)
    inner.save(str(home / "bytes.json"))
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(home / "bytes.json"), eos_token="<e>"
    )
    fast.save_pretrained(home / "model")
    sizes = {"n_embd": 128, "n_layer": 4, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=300, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(home / "model")
    return [str(home / "data.csv"), f"--model={home / 'model'}"]


def serve(command, out):
    log = os.open(f"{out}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["iclscope", *command, f"--out={out}"]
    iclscope()


def attempt(command, out, seconds=None, with_workers=True):
    """Whether the command finished before its time was up."""
    process = multiprocessing.Process(target=serve, args=(command, out))
    process.start()
    process.join(seconds)
    workers = []
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(process.pid).children()
    process.kill()
    process.join()
    for worker in workers if with_workers else ():
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    for worker in workers:  # Left alone, each saves its step and ends.
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
    if process.exitcode not in (0, -9):
        sys.exit(f"{command[0]} failed:\n{Path(f'{out}.log').read_text()}")
    return process.exitcode == 0


def kept(out):
    """The work that a folder holds: each run's step, and an audit's stored scores."""
    found = {}
    for cache in out.glob("scores/*.sqlite"):
        # From a copy, since opening it would finish the recovery that the next start must do.
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(cache.parent, Path(scratch, "scores")) / cache.name
            with closing(sqlite3.connect(copy)) as database:
                has_table = database.execute("SELECT 1 FROM sqlite_master").fetchone()
                rows = database.execute("SELECT key FROM kept").fetchall() if has_table else []
        found[cache] = len(rows)
    for folder in out.rglob("checkpoints"):
        if checkpoint := load_checkpoint(folder):  # It raises if the latest is damaged.
            found[folder] = checkpoint.step
    return found


def results(out):
    return {p.relative_to(out): p.read_bytes() for pattern in RESULTS for p in out.rglob(pattern)}


def ordeal(command, home, kills):
    attempt(command, home / "warm")
    began = time.monotonic()
    attempt(command, home / "unbroken")
    seconds, expected = time.monotonic() - began, results(home / "unbroken")
    chance, killed, midway, lost, equal = random.Random(0), 0, 0, 0, []
    while killed < kills:
        out, before, finished = home / f"broken-{len(equal)}", {}, False
        while not finished:
            limit = chance.uniform(0, seconds) if killed < kills else None
            finished = attempt(command, out, limit, with_workers=chance.random() < 0.5)
            after = kept(out)
            killed += not finished
            midway += not finished and after != before
            lost += any(after.get(name, -1) < amount for name, amount in before.items())
            before = after
        equal.append(results(out) == expected)
    print(
        f"{command[0]}: {killed} kills, {midway} of them after new work was stored. {lost} lost "
        f"work. {sum(equal)} of {len(equal)} folders equal the unbroken one in "
        f"{len(expected)} files.",
        flush=True,
    )
    return bool(expected) and all(equal) and not lost


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commands", nargs="*", default=["run", "sweep", "audit"])
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    if unknown := set(options.commands) - {"run", "sweep", "audit"}:
        parser.error(f"{unknown.pop()} is not run, sweep or audit")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOAD + AUDIT_PRELOAD * ("audit" in options.commands))
    passed = []
    for name in options.commands:
        with tempfile.TemporaryDirectory() as home:
            passed.append(ordeal(command_for(name, Path(home)), Path(home), options.kills))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
