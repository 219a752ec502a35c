import pytest
from hypothesis import given
from hypothesis import strategies as st

from iclscope.evaluation.events import Events, Timeline


def events_of(values):
    timeline = Timeline()
    for index, value in enumerate(values):
        timeline.add(10 * index, value)
    return timeline.events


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
    assert events_of(epistemic) == events


@pytest.mark.slow
@given(st.lists(st.integers(0, 50), min_size=1, max_size=12), st.sampled_from([2**-20, 2**10]))
def test_events_are_ordered_and_free_of_scale(values, scale):
    events = events_of(values)
    assert events == events_of([value * scale for value in values])
    assert events.eu_collapse is None or events.eu_collapse > events.eu_peak > 0
