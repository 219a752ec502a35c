"""What a `Monitor` hands over so that another can go on from it."""

import copy
import os
from collections.abc import Mapping
from typing import Literal, TypedDict, cast

import msgspec

from iclscope.errors import UserError
from iclscope.evaluation.records import ReadingRow
from iclscope.monitor.cadence import Ticks
from iclscope.runs.migrations import migrate_monitor_state
from iclscope.runs.monitored import MonitoredFolder


class MonitorState(TypedDict):
    """The result of `Monitor.state_dict`, in plain JSON values.

    Attributes:
        format_version: The version of this record.
        seconds: How long the run has been monitored.
        rows: The seen and the held-out row of each reading.
        ticks: Where the count of steps stands.
        weights: The file of each kept step, relative to the folder of weights.
        digests: The SHA-256 of each such file that the monitor wrote itself.
    """

    format_version: Literal[1]
    seconds: float
    rows: list[ReadingRow]
    ticks: Ticks
    weights: dict[str, str]
    digests: dict[str, str]


def checked_state(stored: object, folder: MonitoredFolder | None) -> MonitorState:
    """A copy of a user's stored state, once it is seen to be one. `folder` has its weights."""

    def find_weights(row: ReadingRow) -> str | None:
        path = folder.weights_named_by_step(row) if folder else None
        return os.path.relpath(path, folder.weights) if folder and path else None

    state = copy.deepcopy(dict(stored)) if isinstance(stored, Mapping) else {}
    migrate_monitor_state(state, find_weights)
    try:
        msgspec.convert(state, MonitorState)
    except msgspec.ValidationError as error:
        raise UserError(
            f"This is not a Monitor's state of format 1 ({error}). Load one from "
            "Monitor.state_dict(), and upgrade iclscope if a newer release wrote it."
        ) from error
    return cast(MonitorState, state)
