"""A Lightning callback that runs a `Monitor`, and lets IVON train."""

from typing import TYPE_CHECKING, Any

from iclscope.files.extras import require
from iclscope.integrations.finishing import read_last
from iclscope.integrations.held_draw import HeldDraw
from iclscope.monitor.monitor import Monitor
from iclscope.monitor.reading import Reading

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = require("lightning.pytorch", "lightning").Callback


class MonitorCallback(Callback):
    """Ticks `monitor` after each optimiser step, logs its readings, and stops when it asks.

    Its history goes into Lightning's checkpoints. Under automatic optimisation with IVON, every
    batch runs at that step's draw of the weights. For that alone, leave `monitor` out.
    """

    def __init__(self, monitor: Monitor | None = None) -> None:
        self.monitor, self._draw, self._step = monitor, HeldDraw(), -1

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._tick(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if pl_module.automatic_optimization and trainer.optimizers:
            self._draw.hold(trainer.optimizers[0])

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._draw.release()

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._draw.release()
        self._tick(trainer)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._draw.release()  # The module can end an epoch after a batch has started.

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._draw.release()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer, read_last(self.monitor, trainer.global_step))

    def state_dict(self) -> dict[str, Any]:
        return self.monitor.state_dict() if self.monitor else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.monitor and state_dict:
            self.monitor.load_state_dict(state_dict)

    def _tick(self, trainer: Any) -> None:
        if self.monitor and trainer.global_step != self._step:
            self._step = trainer.global_step
            self._log(trainer, self.monitor.tick(self._step))
            trainer.should_stop |= self.monitor.should_stop

    def _log(self, trainer: Any, reading: Reading | None) -> None:
        for logger in trainer.loggers if reading and not reading.error else ():
            logger.log_metrics(reading.scalars(), reading.step)  # type: ignore[union-attr]
