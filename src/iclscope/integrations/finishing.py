"""The reading that ends a trainer's run."""

from iclscope.monitor.monitor import Monitor
from iclscope.monitor.reading import Reading
from iclscope.posteriors.processes import leads


def read_last(monitor: Monitor | None, step: int) -> Reading | None:
    """Whatever the cadence, unless that step has been read."""
    if monitor and leads() and all(reading.step != step for reading in monitor.history[-1:]):
        return monitor.observe(step)
    return None
