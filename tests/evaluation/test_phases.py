import pytest
from hypothesis import given
from hypothesis import strategies as st

from iclscope.evaluation.phases import Events, Signal, Timeline


def history(held_out, seen=None, aleatoric=None, held_out_aleatoric=None):
    aleatoric = aleatoric or [2.0] + [0.1] * (len(held_out) - 1)
    columns = zip(
        seen or held_out, aleatoric, held_out, held_out_aleatoric or aleatoric, strict=True
    )
    return [Signal(10 * index, *values) for index, values in enumerate(columns)]


@pytest.mark.parametrize(
    ("epistemic", "events"),
    [
        ([1, 3, 6, 4, 3, 2], Events(20, 40)),
        ([1, 3, 6, 3, 4, 2], Events(20, 50)),  # A dip that does not last is no collapse.
        ([1, 3, 6, 5, 4], Events(20, None)),
        ([1, 3, 6, 5.5], Events(None, None)),  # It has not come down yet.
        ([9, 1, 5, 2], Events(20, 30)),  # The initial weights' EU is no peak.
        ([6, 4, 2, 1], Events(None, None)),
        ([1, 1.2, 0.5], Events(None, None)),
        ([0, 0, 0], Events(None, None)),
        ([1], Events(None, None)),
    ],
)
def test_events(epistemic, events):
    assert Timeline(history(epistemic)).events == events


@pytest.mark.parametrize(
    ("signals", "phase"),
    [
        (history([1]), "untrained"),
        (history([1, 6, 1], aleatoric=[2, 2, 1.9]), "untrained"),
        (history([1, 6, 1], aleatoric=[2, 2, 1]), "learning"),
        (history([1, 6, 6]), "learning"),
        (history([1, 6, 1], held_out_aleatoric=[2, 2, 2]), "learning"),
        (history([1, 9, 20], seen=[1, 5, 1]), "memorising"),
        (history([1, 40, 20], seen=[1, 5, 1]), "memorising"),  # A collapse does not close the gap.
        (history([1, 6, 1]), "generalising"),
        (history([0.01, 0.06, 0.01], seen=[0.01, 0.01, 1e-4]), "generalising"),  # Both tiny.
    ],
)
def test_phases(signals, phase):
    assert Timeline(signals).phase == phase


@given(st.lists(st.integers(0, 50), min_size=1, max_size=12), st.sampled_from([2**-20, 2**10]))
def test_events_are_ordered_and_free_of_scale(values, scale):
    events = Timeline(history(values)).events
    assert events == Timeline(history([value * scale for value in values])).events
    assert events.eu_collapse is None or events.eu_collapse > events.eu_peak > 0
