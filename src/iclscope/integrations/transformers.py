"""A `transformers.Trainer` callback that runs a `Monitor`, and lets IVON train."""

from typing import TYPE_CHECKING, Any, Self

from iclscope.files.extras import require
from iclscope.integrations.held_draw import HeldDraw
from iclscope.integrations.watching import Watch
from iclscope.monitor.monitor import Monitor
from iclscope.monitor.reading import Reading

if TYPE_CHECKING:
    from transformers import TrainerCallback
else:
    TrainerCallback = require("transformers", "llm").TrainerCallback

_KEY = "iclscope.Monitor"


class MonitorCallback(TrainerCallback):
    """A `transformers.Trainer` callback that runs a `Monitor`, and lets `IVON` train.

    It ticks the monitor after each optimiser step, and stops when it asks. The history goes into
    each checkpoint's `trainer_state.json`. With IVON, all the batches of a step run at one draw of
    the weights. For that alone, leave `monitor` out.

    `Trainer` tells no callback of an exception, which can therefore leave a draw in the weights
    until training starts again. `with callback: trainer.train()` takes it out at once.

    Args:
        monitor: A `Monitor` of the model that is trained, or of a part of it.
    """

    def __init__(self, monitor: Monitor | None = None) -> None:
        self.monitor = monitor
        self._draw = HeldDraw()
        self._watch = Watch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw.release()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._draw.recover()
        if self.monitor and state.global_step and _KEY in state.stateful_callbacks:
            self.monitor.load_state_dict(state.stateful_callbacks[_KEY])
        self._tick(state, parts["model"])

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._draw.hold(parts["optimizer"])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._draw.release()

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._tick(state, parts["model"])
        control.should_training_stop |= bool(self.monitor and self.monitor.should_stop)
        self._read_if_stopping(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._draw.release()  # Another callback can stop training between two batches of a step.
        self._read_if_stopping(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._read_if_stopping(state, control)  # Early stopping decides at the evaluation before.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.load_best_model_at_end:
            self._read_if_stopping(state, control)

    def _read_if_stopping(self, state: Any, control: Any) -> None:
        """Take the last reading at once, since the best model may be loaded before the end."""
        if control.should_training_stop:
            self._store_history(state, self._watch.read_last(self.monitor, state.global_step))

    def _tick(self, state: Any, trained: Any) -> None:
        if self.monitor:
            self._store_history(state, self._watch.tick(self.monitor, state.global_step, trained))

    def _store_history(self, state: Any, reading: Reading | None) -> None:
        if self.monitor and reading:
            # `Trainer` copies it when it saves a checkpoint.
            state.stateful_callbacks[_KEY] = self.monitor._shared_state()
