"""Two real processes, which meet on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from iclscope.runs.checkpoints import load_checkpoint
from iclscope.runs.folder import RunFolder
from iclscope.seeds import stream
from iclscope.training.loop import train


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *place, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Rank 0's and rank 1's mean and curvature, for a way of training."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("loops.py"), folder)
    assert RunFolder(folder / "run").read().steps == [0, 2, 4, 6]
    stored = [safetensors.torch.load_file(folder / f"{rank}.safetensors") for rank in (0, 1)]
    return lambda way: [{k: own[f"{way}/{k}"] for k in ("mean", "curvature")} for own in stored]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ddp", "lightning", "trainer"])
def test_processes_agree_with_each_other_and_with_one_process(ranks, reference, way):
    first, second = ranks(way)
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, reference)


def test_a_draw_for_each_process_is_one_process_with_two_draws(ranks, loops):
    def as_rank(seed, purpose, step, draw, rank, device):
        return stream(seed, purpose, step, rank, draw, device=device)

    model = loops.Net()
    model.optimizer = optimizer = loops.ivon(model, mc_samples=2)
    with patch("iclscope.posteriors.ivon_step.stream", as_rank):
        for batch in torch.utils.data.DataLoader(loops.ROWS, loops.BATCH):
            for draw in (0, 1):
                with optimizer.sampled_params(train=True):
                    model(batch["x"][draw::2], batch["labels"][draw::2])["loss"].backward()
            optimizer.step()
    first, second = ranks("sync")
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, loops.outcome(model))


@pytest.mark.slow
def test_our_own_loop_shares_uneven_batches(tiny, tiny_config, tmp_path):
    keys = ["posterior=ivon", "train.batch_size=7", "train.micro_batch=3"]
    printed = torchrun("-m", "iclscope", "run", "grok", *tiny, *keys, "--out", tmp_path / "two")
    assert printed.count("Phase:") == 1
    train(tiny_config(*keys), RunFolder(tmp_path / "one"))
    one, two = (load_checkpoint(tmp_path / name / "checkpoints").state for name in ("one", "two"))
    for state in (one, two):
        del state["ivon"]["ivon"]["first_losses"]  # They are of each process's own micro-batches.
    assert_close(two, one, atol=1e-5, rtol=1e-3)
