"""Running each search for a vanishing or exploding gradient, and keeping those results that explain the most."""

from ..._report import Chart
from ..._report.enums import Kind
from ..._report.evidence.scale import (
    Float16Overflow,
    Float16Underflow,
    Flushed,
    GradientTrend,
    LargeGradient,
    Saturated,
)
from . import operations, trends
from .leaves import LeafGradients

Problem = GradientTrend | Saturated | LargeGradient | Float16Underflow | Float16Overflow | Flushed

MAX_SCAN_CHARTS = 6  # a model that scans in every layer would otherwise fill pages


def scale_problems(leaves: LeafGradients, as_float16: bool) -> tuple[list[Problem], list[Chart]]:
    """The evidence, and charts of the gradient by layer and by iteration.

    Args:
        as_float16: Judge all values as if they were float16.
    """
    in_scans, scan_charts = trends.along_scans(leaves)
    in_layers, layer_charts = trends.through_layers(leaves)
    found: list[Problem] = [*in_scans, *in_layers]

    # A trend explains more than its largest step would.
    kinds = {trend.kind for trend in [*in_scans, *in_layers]}
    if Kind.VANISHING not in kinds:
        found += operations.saturated(leaves)
    if Kind.EXPLODING not in kinds:
        found += operations.large(leaves)
    found += operations.flushed(leaves)
    found += operations.beyond_float16(leaves, as_float16)
    return found, [*layer_charts, *scan_charts[:MAX_SCAN_CHARTS]]
