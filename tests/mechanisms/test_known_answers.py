"""Networks whose weights were set by hand, and untrained ones, through `iclscope.explain`."""

import pytest
import torch

import iclscope
from iclscope.models.transformer import Transformer
from iclscope.runs.folder import RunFolder
from iclscope.seeds import stream
from iclscope.training.loop import train
from iclscope.training.recipes import load_config

pytestmark = pytest.mark.usefixtures("unshaped")

LENGTH = 16
HEAD_WIDTH = 16
SHAPE = "model.width=48 model.heads=3 model.mlp_ratio=1 task.length=16 task.tasks=null"
BRIEF = (
    "device=cpu train.steps=1 train.compile=none readings.prompts=4 readings.probes=false "
    "laplace.prompts=4 laplace.samples=2"
)
# The parts of the residual stream. The last dimension stays zero.
TOKEN, PREVIOUS, ANSWER, ROWS, PLACE = torch.arange(37).split([4, 4, 4, 9, LENGTH])
SHARP = 10.0


def run_of(recipe, keys, folder):
    train(load_config(recipe, f"{BRIEF} {keys}".split()), RunFolder(folder))
    return folder


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return run_of("markov", f"{SHAPE} task.alpha={1 / 3}", tmp_path_factory.mktemp("chain"))


@pytest.fixture(scope="module")
def urn(tmp_path_factory):
    return run_of(
        "urn", f"{SHAPE} task.classes=3 task.alpha={1 / 3}", tmp_path_factory.mktemp("urn")
    )


def explained(folder, build, prompts=384):
    """The summary for a run whose last weights are those that `build` makes of its first."""
    run = iclscope.load_run(folder)
    model = build(run.untrained_model())
    run.model = lambda step: model
    return iclscope.explain(run, step=1, prompts=prompts).summary


def verdicts(summary):
    return {claim["name"]: claim["verdict"] for claim in summary["claims"]}


def increase(summary, site, head=None):
    rows = summary["ablations"]
    return next(row["loss_increase"] for row in rows if (row["site"], row["head"]) == (site, head))


def reading(dimensions):
    """Rows that read these dimensions after a layer norm, with the mean that it took put back."""
    return torch.eye(48)[dimensions] - torch.eye(48)[-1]


def blank(model):
    """Only the embedding is left: a one-hot token, beside a one-hot position."""
    model.requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(1 if weight.ndim == 1 else 0)
    model.embedding.answers[:] = torch.eye(48)[TOKEN[:3]]
    model.embedding.others[:] = torch.eye(48)[TOKEN[3]]
    model.embedding.positions[:] = torch.eye(48)[PLACE]
    return model


def set_head(block, head, query, key, value, into, gain):
    start = head * HEAD_WIDTH
    for layer, rows in ((block.query, SHARP * query), (block.key, key), (block.value, value)):
        layer.weight[start : start + len(rows)] = rows
    block.mix.weight[into, start + torch.arange(len(into))] = gain


def with_previous_token_head(model):
    query, key = reading(PLACE[1:]), reading(PLACE[:-1])
    set_head(model.blocks[0], 1, query, key, reading(TOKEN), PREVIOUS, gain=0.2)
    return model


def shares():
    """A value that counts a draw for its class, and the start token as a third of each."""
    return reading(TOKEN[:3]) + reading(TOKEN[3]) / 3


def induction_circuit(model):
    with_previous_token_head(blank(model))
    query, key = reading(TOKEN[:3]), reading(PREVIOUS[:3])
    set_head(model.blocks[1], 2, query, key, shares(), ANSWER[:3], gain=0.2)
    model.head.weight[:] = 0.7 * reading(ANSWER[:3])
    return model


def counting_circuit(model):
    """Head r of the second layer averages the start token with all that followed state r, which
    gives the posterior mean of row r. The MLP then lets the present state's row through."""
    block = with_previous_token_head(blank(model)).blocks[1]
    always = reading(TOKEN).sum(0, keepdim=True)
    for state, row in enumerate(ROWS.split(3)):
        key = reading(PREVIOUS[state, None]) + reading(TOKEN[3])
        set_head(block, state, always, key, shares(), row, gain=0.02)
        others = always - reading(TOKEN[state])
        block.up.weight[row] = reading(row) - others
        block.down.weight[ANSWER[:3], row] = 1
    model.head.weight[:] = 2.5 * reading(ANSWER[:3])
    return model


def averaging_layer(model):
    nothing = torch.zeros(1, 48)
    set_head(blank(model).blocks[0], 0, nothing, nothing, shares(), ANSWER[:3], gain=0.2)
    model.head.weight[:] = 0.7 * reading(ANSWER[:3])
    return model


@pytest.mark.slow
def test_it_finds_a_planted_induction_circuit_and_ablation_removes_the_behaviour(chain):
    summary = explained(chain, induction_circuit)
    circuits = {row["pattern"]: row for row in summary["circuits"]}
    found = {pattern: row["heads"] for pattern, row in circuits.items()}
    assert found == {"evidence": [[1, 2]], "induction": [[1, 2]], "previous": [[0, 1]]}
    assert verdicts(summary).items() >= {
        ("evidence heads", "holds"),
        ("induction heads", "holds"),
        ("previous heads", "holds"),
        ("duplicate heads", "does not hold"),
    }
    assert verdicts(summary)["task vector"] != "holds"
    assert circuits["induction"]["others_increase"] == 0
    assert "for as many other heads)" in summary["finding"]
    assert circuits["induction"]["share"] == pytest.approx(1, abs=0.05)
    assert increase(summary, "blocks.1.heads", 0) == increase(summary, "blocks.0.mlp") == 0
    assert summary["finding"].startswith("Head L1H2 attends to the states that followed")


def test_a_planted_head_that_nothing_reads_is_no_mechanism(urn):
    summary = explained(urn, lambda model: with_previous_token_head(averaging_layer(model)))
    (circuit,) = summary["circuits"]
    assert (circuit["pattern"], circuit["heads"]) == ("previous", [[0, 1]])
    assert verdicts(summary)["previous heads"] == "does not hold"


@pytest.mark.slow
def test_it_finds_a_planted_posterior_and_the_task_vector_that_carries_it(chain):
    summary = explained(chain, counting_circuit)
    rows = [row for row in summary["decoding"] if row["target"] == "posterior"]
    exact = {row["site"] for row in rows if row["r2"] > 0.97}
    assert {"blocks.1.attention"} <= exact <= {"blocks.1.attention", "blocks.1"}
    for name in (
        "posterior decodable beyond controls",
        "task decodable beyond controls",
        "task vector",
    ):
        assert verdicts(summary)[name] == "holds"
    assert increase(summary, "blocks.1.attention") > 0.9 * summary["gain"][0] > 0.2
    assert "and the model needs that site" in summary["finding"]
    moves = {row["site"]: row for row in summary["task_vectors"] if row["into"] == "another task"}
    assert moves["blocks.1.attention"]["toward_task"] > 0.7
    assert abs(moves["blocks.1.attention"]["toward_answer"]) < 0.1
    assert moves["blocks.1"]["toward_task"] == pytest.approx(0, abs=1e-4)
    assert moves["blocks.1"]["toward_answer"] == pytest.approx(1, abs=1e-4)


def test_an_urns_planted_posterior_is_found_and_so_is_that_its_output_gives_it_away(urn):
    summary = explained(urn, averaging_layer)
    r2 = {
        row["site"]: row["r2"]
        for row in summary["decoding"]
        if (row["target"], row["position"]) == ("posterior", "query")
    }
    assert r2["blocks.0.attention"] > 0.999
    assert r2["embedding"] < 0.7
    assert increase(summary, "blocks.0.heads", 0) > 0.9 * summary["gain"][0] > 0.2
    assert verdicts(summary)["posterior decodable beyond controls"] == "does not hold"
    assert (
        "A control decodes the posterior mean of the urn's shares about as well"
        in summary["finding"]
    )
    assert [part["name"] for part in summary["left_out"]] == ["task vectors"]


@pytest.mark.slow
def test_a_posterior_that_is_held_but_not_used_is_told_from_one_that_is_used(chain):
    def with_unread_rows(model):
        """The first layer averages, which gives the answer. Nothing reads the second's rows."""
        counting_circuit(model).blocks[1].down.weight[:] = 0
        nothing = torch.zeros(1, 48)
        set_head(model.blocks[0], 0, nothing, nothing, shares(), ANSWER[:3], gain=0.05)
        return model

    summary = explained(chain, with_unread_rows)
    assert verdicts(summary)["posterior decodable beyond controls"] == "holds"
    assert "but the model hardly needs that site" in summary["finding"]


def test_too_few_prompts_give_no_verdict_on_a_posterior_that_is_partly_there(chain):
    claims = explained(chain, induction_circuit, prompts=24)["claims"]
    claim = next(
        claim for claim in claims if claim["name"] == "posterior decodable beyond controls"
    )
    assert claim["verdict"] == "inconclusive"
    assert "cannot tell" in claim["evidence"]
    assert "R² may reach 1.00" in claim["evidence"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_an_untrained_model_has_no_mechanism(chain, seed):
    """A chain is the hard case, since its posterior can be half decoded from random weights. Each
    model has other weights than its control, and every second one has large ones."""

    def redrawn(model):
        config = model.config
        if seed % 2:
            config = type(config)(**vars(config) | {"init_std": 0.3})
        return Transformer(config, model.layout, stream(seed, "untrained"))

    summary = explained(chain, redrawn, prompts=96)
    assert "holds" not in verdicts(summary).values()
    assert summary["finding"].startswith("No circuit was found")
