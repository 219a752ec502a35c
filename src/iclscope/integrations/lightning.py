"""A Lightning callback that runs a `Monitor`, and lets IVON train."""

from typing import TYPE_CHECKING, Any, cast

from iclscope.files.extras import require
from iclscope.integrations.held_draw import HeldDraw
from iclscope.integrations.watching import Watch
from iclscope.monitor.kept_weights import checksums
from iclscope.monitor.monitor import Monitor
from iclscope.monitor.reading import Reading
from iclscope.monitor.state import MonitorState

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = require("lightning.pytorch", "lightning").Callback

_UNCOUNTED = "uncounted_steps"


class MonitorCallback(Callback):
    """A Lightning callback that runs a `Monitor`, and lets `IVON` train.

    It ticks the monitor after each optimiser step, logs its readings, and stops when it asks.

    A step is one of Lightning's `global_step`, or a batch that moved the weights without one, as
    when the optimiser is stepped outside Lightning's wrapper. The last reading is of the weights
    that `fit` leaves in the model, which another callback may have averaged.

    Its history goes into Lightning's checkpoints. Under automatic optimisation with IVON, every
    batch runs at that step's draw of the weights. For that alone, leave `monitor` out.

    Args:
        monitor: A `Monitor` of the module that is trained, or of a part of it.
    """

    def __init__(self, monitor: Monitor | None = None) -> None:
        self.monitor = monitor
        self._draw = HeldDraw()
        self._watch = Watch()
        self._step: int | None = None  # The step of the last tick.
        self._uncounted = 0  # Steps that `global_step` has missed.
        self._weights: dict[str, int] = {}  # Their checksums, under manual optimisation.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._weights_moved(pl_module)
        self._tick(trainer, pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if pl_module.automatic_optimization and trainer.optimizers:
            self._draw.hold(trainer.optimizers[0])

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._draw.release()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._draw.release()
        if self._weights_moved(pl_module) and self._step_of(trainer) == self._step:
            self._uncounted += 1
        self._tick(trainer, pl_module)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._draw.release()  # The module can end an epoch after a batch has started.

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._draw.release()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, self._watch.read_last(self.monitor, self._step_of(trainer)))

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._step is not None:  # A later callback may have changed the weights as it ended.
            self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        """Collect the monitor's history, which Lightning stores in its checkpoints.

        Returns:
            A dict of plain JSON values, which is empty if there is no monitor.
        """
        return {**self.monitor.state_dict(), _UNCOUNTED: self._uncounted} if self.monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Give the monitor the history from a checkpoint. Lightning calls this on resuming."""
        if self.monitor and state_dict:
            self.monitor.load_state_dict(cast(MonitorState, state_dict))
            self._uncounted = state_dict.get(_UNCOUNTED, 0)

    def _step_of(self, trainer: Any) -> int:
        return trainer.global_step + self._uncounted

    def _weights_moved(self, pl_module: Any) -> bool:
        """Whether manual optimisation has changed a trainable weight since this was last asked."""
        if not self.monitor or pl_module.automatic_optimization:
            return False
        trainable = (item for item in pl_module.named_parameters() if item[1].requires_grad)
        before = self._weights
        self._weights = checksums(trainable)
        return self._weights != before

    def _tick(self, trainer: Any, pl_module: Any) -> None:
        if self.monitor and self._step_of(trainer) != self._step:
            self._step = self._step_of(trainer)
            self._log(trainer, self._watch.tick(self.monitor, self._step, pl_module))
            trainer.should_stop |= self.monitor.should_stop

    def _log(self, trainer: Any, reading: Reading | None) -> None:
        if reading and not reading.error:
            for logger in trainer.loggers:
                logger.log_metrics(reading.scalars(), reading.step)
