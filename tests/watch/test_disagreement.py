"""When two runs of one step count as different."""

import types

import numpy as np
import pytest

from gradguard._report.evidence.origin import Disagreement
from gradguard._watch.history.summaries import StepSummary
from gradguard._watch.origin.history_replay import StepEffect
from gradguard._watch.origin.search import disagreement

FIRST = [np.inf, 0.5, 2.0, 3.0, 1e-9]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ([np.inf, 0.5000001, 2.0, 2.999999, 1e-9], None),  # a scatter added in another order
        ([np.nan, 0.5, 2.0, 3.0, 3e-9], None),  # so an overflow ended as NaN, and a sum cancelled differently
        ([np.inf, 0.6, 2.0, 3.0, 1e-9], Disagreement.OTHER_NUMBERS),
        ([np.inf, 0.5, np.nan, 3.0, 1e-9], Disagreement.OTHER_NUMBERS),
    ],
)
def test_only_more_than_rounding_points_to_the_hardware(second, expected):
    effects = (StepEffect(StepSummary(np.float32(values), 4), np.zeros(4), True) for values in (FIRST, second))
    replay = types.SimpleNamespace(effect=lambda *_: next(effects), runner=types.SimpleNamespace(is_jitted=True))
    assert disagreement(replay, 0, []) is expected
