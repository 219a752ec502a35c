"""What a Monitor makes of labels: skill, the baseline, the best step and its weights."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from iclscope import Monitor
from iclscope.monitor.baseline import kernel_ridge


def brier_skill(logits, y):
    truth = F.one_hot(y, logits.shape[-1]).double()
    error = (logits.double().softmax(-1) - truth).square().sum(-1).mean()
    return pytest.approx(1 - error.item() / truth.var(0, correction=0).sum().item(), abs=1e-5)


@pytest.mark.parametrize(
    "given",
    [
        lambda x, y: {"held_out": x, "labels": y},
        lambda x, y: {"held_out": x.numpy(), "labels": y.tolist()},
        lambda x, y: {"held_out": {"input": x}, "labels": y},
        lambda x, y: {"held_out": [*zip(x.split(7), y.split(7), strict=True)], "labels": True},
        lambda x, y: {"held_out": (x, F.one_hot(y) * 0.7 + 0.1), "labels": True},
    ],
)
def test_skill_is_that_of_a_plain_pass(classifier, given):
    (x, new), (y, labels) = torch.randn(2, 60, 4), torch.randint(3, (2, 60))
    reading = Monitor(classifier, seen=(x, y), **given(new, labels)).observe(0)
    assert reading.seen_skill == brier_skill(classifier.eval()(x), y)
    assert reading.skill == brier_skill(classifier(new), labels)


@pytest.mark.parametrize("form", ["tokens", "labels", "padded", "shifted", "next", "own labels"])
def test_a_language_model_is_scored_on_the_next_token(gpt2, form):
    ids, kept = torch.randint(20, (24, 8)), 5 if form == "padded" else 8
    gpt2.lm_head.weight.data.normal_()
    batch = {
        "tokens": ids,
        "labels": {"input_ids": ids, "labels": ids},
        "padded": {
            "input_ids": ids,
            "attention_mask": (torch.arange(8) < kept).expand(24, 8).long(),
        },
        "shifted": (ids[:, :-1], ids[:, 1:]),
        "next": {"input_ids": ids[:, :-1], "labels": ids[:, 1:]},
        "own labels": (ids, ids.masked_fill(torch.arange(8) == 0, -100)),
    }[form]
    reading = Monitor(gpt2, seen=batch, held_out=batch, labels=True).observe(0)
    first = int(form == "own labels")  # There a label of -100 also masks its own position.
    logits = gpt2.eval()(ids).logits[:, first : kept - 1].flatten(0, 1)
    assert reading.skill == brier_skill(logits, ids[:, first + 1 : kept].flatten())


@pytest.mark.parametrize("shifted", [False, True])
def test_only_the_answer_of_a_prompt_is_scored_whoever_shifts_it(gpt2, shifted):
    ids = torch.randint(20, (24, 8))
    labels = ids.masked_fill(torch.arange(8) < 6, -100)
    batch = {"input_ids": ids, "labels": labels.roll(-1, 1) if shifted else labels}
    gpt2.lm_head.weight.data.normal_()
    reading = Monitor(gpt2, seen=batch, held_out=batch, labels=True).observe(0)
    logits = gpt2.eval()(ids).logits[:, 5:7].flatten(0, 1)
    assert reading.skill == brier_skill(logits, ids[:, 6:].flatten())


def test_labels_that_are_neither_this_token_nor_the_next_are_asked_about(gpt2):
    ids, targets = torch.randint(20, (2, 24, 8))
    with pytest.raises(ValueError, match=r"neither the input tokens.*Pass \(batch, targets\)"):
        Monitor(gpt2, seen={"input_ids": ids, "labels": targets}, held_out=ids)
    gpt2.lm_head.weight.data.normal_()
    pair = {"input_ids": ids, "attention_mask": (torch.arange(8) < 5).expand(24, 8).long()}, targets
    logits = gpt2.eval()(ids).logits[:, :5].flatten(0, 1)
    reading = Monitor(gpt2, seen=pair, held_out=ids).observe(0)
    assert reading.seen_skill == brier_skill(logits, targets[:, :5].flatten())


def test_a_second_input_is_not_taken_for_labels():
    model = nn.ModuleDict({"head": nn.Linear(4, 3)})
    model.forward = lambda x, group: model.head(x + group[:, None])
    batch = torch.randn(32, 4), torch.randint(3, (32,))
    with pytest.raises(ValueError, match="seen has none that fit"):
        Monitor(model, seen=batch, held_out=batch, labels=True)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (True, "held_out has none that fit"),
        (torch.full((48,), 7), "held_out has none that fit"),
        (torch.zeros(5), "labels does not go with held_out"),
        ("y", "labels does not go with held_out"),
    ],
)
def test_labels_that_do_not_fit_are_refused(classifier, prompts, labels, words):
    prompts["seen"] = prompts["seen"], torch.randint(3, (96,))
    with pytest.raises(ValueError, match=words):
        Monitor(classifier, **prompts, labels=labels)


def test_the_baselines_error_is_that_of_refitting_without_each_row():
    x, new = torch.randn(2, 30, 3)
    y = (x[:, :2].sin() + 0.3 * torch.randn(30, 2)).double()
    scale = 2 * torch.cdist(x, x).square().mean()
    kernel, across = ((-torch.cdist(a, x).square() / scale).exp().double() for a in (x, new))
    centred, fits = y - y.mean(0), []
    for ridge in 10 ** torch.arange(-4, 3.1, 0.5):
        whole, errors = kernel + ridge * torch.eye(30), []
        for out in torch.eye(30, dtype=torch.bool):
            weights = torch.linalg.solve(whole[~out][:, ~out], centred[~out])
            errors.append((kernel[out][:, ~out] @ weights - centred[out]).square().sum().item())
        fits.append((sum(errors) / 30, across @ torch.linalg.solve(whole, centred) + y.mean(0)))
    error, predicted = min(fits, key=lambda fit: fit[0])
    assert kernel_ridge(x, y, new)[0] == pytest.approx(error, rel=1e-4)
    torch.testing.assert_close(kernel_ridge(x, y, new)[1], predicted, atol=1e-4, rtol=0)


def fit_noise(share, steps=600, labelled=False, **options):
    """An MLP on blobs of which a share have random labels. Its weights and accuracy by step."""
    torch.manual_seed(0)
    clean, labels = torch.randint(4, (2, 400))
    centres = torch.randn(4, 16)
    x, new = centres[clean] + torch.randn(400, 16), centres[labels] + torch.randn(400, 16)
    y = torch.where(torch.rand(400) < share, torch.randint(4, (400,)), clean)
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 4))
    options |= {"labels": labels} if labelled else {}
    monitor = Monitor(model, seen=(x, y), held_out=new, every=20, samples=2, **options)
    optimizer, record = torch.optim.Adam(model.parameters(), 0.005), {}
    for step in range(steps + 1):
        if monitor.tick(step):
            accuracy = (model(new).argmax(1) == labels).float().mean().item()
            record[step] = accuracy, copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model, monitor, record


@pytest.mark.slow
def test_best_step_goes_back_to_before_the_noise_was_fitted(tmp_path, ask, undrawn):
    out = tmp_path / "run"
    model, monitor, record = fit_noise(0.4, keep_best=True, out=out)
    best, last = max(accuracy for accuracy, _ in record.values()), record[600][0]
    assert monitor.history[-1].phase == "memorising"
    assert record[monitor.best_step][0] - last > 0.8 * (best - last) > 0.1
    assert monitor.restore_best() == monitor.best_step
    torch.testing.assert_close(model.state_dict(), record[monitor.best_step][1], atol=0, rtol=0)
    assert len([*out.glob("weights/*.safetensors")]) == 2
    shown = ask("show", out)
    assert f"best reading is that of step {shown['best_step']}" in shown["finding"]
    x, own = torch.randn(32, 16), model[0].weight.detach().clone()
    resumed = Monitor(model, seen=x, held_out=x, out=out, keep_best=True)
    resumed.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
    model[0].weight.data.zero_()
    assert resumed.restore_best() == monitor.best_step
    assert torch.equal(model[0].weight, own)


@pytest.mark.slow
def test_clean_labels_keep_the_last_step_and_random_ones_never_generalise():
    clean, noise = fit_noise(0, 200)[1], fit_noise(1, 300)[1]
    assert (clean.best_step, clean.history[-1].phase) == (200, "generalising")
    assert {reading.phase for reading in noise.history[3:]} == {"memorising"}
    assert noise.best_step is None
    assert "worse than chance" in str(fit_noise(1, 200, labelled=True)[1].history[-1])


@pytest.mark.slow
def test_held_out_labels_decide_and_leave_the_label_free_phase_as_it_was():
    blind, told = (fit_noise(0.4, 160, labelled)[1] for labelled in (False, True))
    assert [r.label_free_phase for r in told.history] == [r.phase for r in blind.history]
    assert told.best_step == max(told.history, key=lambda reading: reading.skill).step


def test_weights_that_were_not_kept_are_refused(classifier, prompts):
    with pytest.raises(ValueError, match="Pass keep_best=True"):
        Monitor(classifier, **prompts).restore_best()
    classifier[0].requires_grad_(False)
    monitor, resumed = (Monitor(classifier, **prompts, keep_best=True) for _ in range(2))
    monitor.observe(0)
    resumed.load_state_dict(monitor.state_dict())
    with pytest.raises(ValueError, match="pass the same out each time"):
        resumed.restore_best()
    classifier[0].requires_grad_(True)
    with pytest.raises(ValueError, match=r"0\.bias was frozen at step 0"):
        monitor.restore_best()


@pytest.mark.parametrize("spoil", [lambda y: y + 1, lambda y: y[:10]])
def test_training_labels_that_do_not_fit_are_refused(spoil):
    x, y = torch.randn(60, 4), torch.arange(60) % 3
    with pytest.raises(ValueError, match="one class, from 0 to 2"):
        Monitor(nn.Linear(4, 3), seen=(x, spoil(y)), held_out=x)
