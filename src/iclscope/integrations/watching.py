"""What the callbacks share: seeing that a `Monitor` reads the weights that are being trained."""

import warnings

from torch import nn

from iclscope.monitor.kept_weights import checksums
from iclscope.monitor.monitor import Monitor
from iclscope.monitor.reading import Reading
from iclscope.posteriors.processes import leads


class Watch:
    """Takes a callback's readings, and remembers the step and the weights of the last one."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._weights: dict[str, int] = {}

    def tick(self, monitor: Monitor, step: int, trained: nn.Module) -> Reading | None:
        """Tick the monitor, and warn if its model is neither a part of `trained` nor follows it."""
        reading = monitor.tick(step)
        if reading is None:
            return None
        weights = _checksums(monitor)
        shared = set(monitor._cases.model.parameters()) & set(trained.parameters())
        if weights == self._weights and step != self._step and not shared:
            warnings.warn(
                "The Monitor's model is not the one that is being trained, and its weights have "
                "not moved since the last reading. Make the Monitor on the trainer's own model.",
                stacklevel=2,
            )
        self._step = step
        self._weights = weights
        return reading

    def read_last(self, monitor: Monitor | None, step: int) -> Reading | None:
        """Read the model whatever the cadence, unless these weights were read at this step."""
        if monitor is None or not leads():
            return None
        weights = _checksums(monitor)
        if step == self._step and weights == self._weights:
            return None
        self._step = step
        self._weights = weights
        return monitor.observe(step)


def _checksums(monitor: Monitor) -> dict[str, int]:
    return checksums(monitor._cases.model.named_parameters())
