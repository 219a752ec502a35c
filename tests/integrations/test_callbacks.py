from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning", "error:zero_grad", "error:The reading"
)


@pytest.fixture(params=["lightning", "transformers"])
def fit(request, loops, tmp_path):
    """Train under either library, accumulating two batches a step, and clipping."""

    def call(model, monitor=None, attach=True, bfloat16=False):
        callbacks = [getattr(loops, f"for_{request.param}").MonitorCallback(monitor)] * attach
        if request.param == "lightning":
            loops.with_lightning(model, callbacks, precision="bf16-mixed" if bfloat16 else 32)
        else:
            with next(iter(callbacks), torch.enable_grad()):
                loops.with_trainer(model, callbacks, tmp_path, bf16=bfloat16).train()
        return loops.outcome(model)

    return call


def failing_at(model, call):
    """Counting the passes of training, and not those of a reading."""
    calls = count(1)
    return model.layers.register_forward_hook(
        lambda layers, *_: 1 / 0 if layers.training and next(calls) == call else None
    )


@pytest.mark.slow
def test_ivon_takes_the_steps_of_a_plain_loop(loops, fit, reference):
    assert_close(fit(loops.Net()), reference)
    unclipped = loops.plain(model := loops.Net(), loops.ivon(model), clip=1e9)
    assert (unclipped["mean"] - reference["mean"]).abs().max() > 0.05


@pytest.mark.slow
def test_ivon_stays_near_them_in_bfloat16(loops, fit, reference):
    model, seen = loops.Net(), set()
    model.layers.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    assert_close(fit(model, bfloat16=True), reference, atol=0.005, rtol=0)
    assert seen == {torch.bfloat16}


def test_lightnings_loss_scaling_is_undone(loops, reference):
    plugin = loops.lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024.0)
    )
    model = loops.Net()
    loops.with_lightning(model, [loops.for_lightning.MonitorCallback()], plugins=plugin)
    assert_close(loops.outcome(model), reference, atol=0.005, rtol=0)


def test_trainers_loss_scaling_is_undone(loops, reference, tmp_path):
    model = loops.Net()
    trainer = loops.with_trainer(model, [loops.for_transformers.MonitorCallback()], tmp_path)
    # Accelerate makes a scaler only for a GPU.
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(model.optimizer)
    trainer.train()
    assert scaler.state_dict()["_growth_tracker"] == loops.STEPS
    assert_close(loops.outcome(model), reference)


@pytest.mark.slow
def test_the_callback_leaves_training_bit_for_bit(loops, fit):
    def trained(attach):
        model = loops.Net(dropout=0.3)
        model.make_optimizer = lambda model: torch.optim.AdamW(model.parameters(), 0.1)
        monitor = loops.watch(model, every=4) if attach else None
        return fit(model, monitor, attach), monitor

    (watched, monitor), (alone, _) = trained(True), trained(False)
    assert_close(watched, alone, atol=0, rtol=0)
    assert [reading.step for reading in monitor.history] == [0, 4, 6]


def test_it_reads_the_mean_and_stops_when_asked(loops, fit):
    model = loops.Net()
    monitor = loops.watch(model, stop_on=("untrained", "learning"), patience=2)
    fit(model, monitor)
    last, fresh = monitor.history[-1], loops.watch(model).observe(2)
    # The skills are measured from the first reading, which for a fresh monitor is this one.
    assert last == replace(fresh, skill=last.skill, seen_skill=last.seen_skill)


def test_an_exception_leaves_no_noise_in_the_weights(loops, fit):
    model = loops.Net()
    before = [weight.clone() for weight in model.parameters()]
    with failing_at(model, 2), pytest.raises(ZeroDivisionError):
        fit(model)
    assert_close(list(model.parameters()), before, atol=0, rtol=0)


def test_several_draws_a_step_are_refused(loops, fit):
    model = loops.Net()
    model.make_optimizer = partial(loops.ivon, mc_samples=2)
    with pytest.raises(ValueError, match="Leave mc_samples out"):
        fit(model)


@pytest.mark.slow
def test_trainer_resumes_after_a_crash_with_the_history(loops, reference, tmp_path):
    model = loops.Net()
    callback = loops.for_transformers.MonitorCallback(loops.watch(model))
    trainer = loops.with_trainer(model, [callback], tmp_path, save_strategy="steps", save_steps=3)
    with failing_at(model, 4 * 2 + 1), pytest.raises(ZeroDivisionError):
        trainer.train()
    callback.monitor = loops.watch(model)
    trainer.train(resume_from_checkpoint=True)
    assert_close(loops.outcome(model), reference)
    assert [reading.step for reading in callback.monitor.history] == [0, 2, 4, 6]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "keys"),
    [
        ("on_step_end", {}),
        ("on_epoch_end", {}),
        ("on_epoch_end", {"save_strategy": "epoch"}),
    ],
)
def test_trainer_reads_the_last_step_when_another_callback_stops_it(loops, tmp_path, hook, keys):
    def stop(self, args, state, control, **_):
        control.should_training_stop = state.global_step == loops.STEPS

    model = loops.Net()
    ours = loops.for_transformers.MonitorCallback(loops.watch(model, every=4))
    theirs = type("Stop", (loops.transformers.TrainerCallback,), {hook: stop})()
    loops.with_trainer(model, [ours, theirs], tmp_path, max_steps=99, **keys).train()
    assert [reading.step for reading in ours.monitor.history] == [0, 4, 6]


def test_lightning_keeps_the_history_in_its_checkpoints_and_logs(loops, tmp_path):
    logger = loops.lightning.pytorch.loggers.CSVLogger(tmp_path)
    callback = loops.for_lightning.MonitorCallback(loops.watch(model := loops.Net()))
    trainer = loops.with_lightning(model, [callback], logger=logger)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert "monitor/epistemic" in next(tmp_path.rglob("metrics.csv")).read_text()
    callback = loops.for_lightning.MonitorCallback(loops.watch(model := loops.Net()))
    loops.with_lightning(model, [callback], resume=tmp_path / "last.ckpt", max_steps=8)
    assert [reading.step for reading in callback.monitor.history] == [0, 2, 4, 6, 8]


def labelled_watch(loops, model, **keys):
    seen = loops.X, loops.X[:, :3].argmax(1)
    return loops.Monitor(model, seen=seen, held_out=-loops.X, samples=2, keep_best=True, **keys)


@pytest.mark.parametrize("wrapped", [False, True])
def test_lightning_counts_the_steps_of_an_optimiser_outside_its_wrapper(loops, tmp_path, wrapped):
    class Manual(loops.Net):
        def training_step(self, batch, index):
            self.manual_backward(self(**batch)["loss"])
            if index % 2:  # Two batches make a step.
                self.optimizers(use_pl_optimizer=wrapped).step()
                self.zero_grad()

    def fit(epochs, resume=None):
        model = Manual()
        model.automatic_optimization = False
        model.make_optimizer = lambda model: torch.optim.Adam(model.parameters(), 0.1)
        monitor = labelled_watch(loops, model, every=5)
        trainer = loops.lightning.Trainer(
            callbacks=[loops.for_lightning.MonitorCallback(monitor)],
            max_epochs=epochs,
            accelerator="cpu",
            **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
        )
        trainer.fit(model, loops.DataLoader(loops.ROWS, 8), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model, monitor

    fit(1)
    model, monitor = fit(2, tmp_path / "last.ckpt")
    assert [reading.step for reading in monitor.history] == [0, 5, 6, 10, 12]
    trained = loops.outcome(model)
    assert monitor.restore_best() == 12
    assert_close(loops.outcome(model), trained, atol=0, rtol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_lightnings_averaged_weights_are_read_and_kept(loops, tmp_path, order):
    model = loops.Net()
    model.make_optimizer = lambda model: torch.optim.Adam(model.parameters(), 0.1)
    monitor = labelled_watch(loops, model, every=6, out=tmp_path)
    averaging = loops.lightning.pytorch.callbacks.WeightAveraging()
    callbacks = [averaging, loops.for_lightning.MonitorCallback(monitor)][::order]
    loops.with_lightning(model, callbacks, max_steps=24)
    averaged = loops.outcome(model)
    assert monitor.history[-1].total == labelled_watch(loops, model).observe(24).total
    assert monitor.restore_best() == 24
    assert_close(loops.outcome(model), averaged, atol=0, rtol=0)
    assert not (tmp_path / "earlier").exists()


def test_a_monitor_on_another_model_than_the_trainers_is_pointed_out(loops, fit):
    with pytest.warns(UserWarning, match="not the one that is being trained"):
        fit(loops.Net(), loops.watch(loops.Net()))
