"""`gradguard show`: print a stored report, or the report in a capture."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._report import Report
from .._report.storage.reading import MAX_JSON_BYTES


def show(options: argparse.Namespace, save: Callable[[Report], None]) -> None:
    with open(options.file, "rb") as file:
        start = file.read(2)
        if start == b"PK":  # a zip file
            report = _capture_report(options.file)
        else:
            # With `start`, this is just enough of a huge file to have it refused.
            report = Report.from_json(start + file.read(MAX_JSON_BYTES))
    report.show(path=options.path)
    save(report)


def _capture_report(path: Path) -> Report:
    """A capture's report, with the statistics of its arguments."""
    import jax

    from .._delivery.capture import load_capture
    from .._device.stats import tree_stats

    def measurable(leaf: Any) -> Any:
        """A Python integer, such as a seed, may be too long for a JAX array."""
        return None if isinstance(leaf, int) and abs(leaf) >= 2**31 else leaf

    capture = load_capture(path)
    for name, tree in (("args", capture.args), ("kwargs", capture.kwargs)):
        if tree:
            capture.report.tables.append(tree_stats(jax.tree.map(measurable, tree), name))
    return capture.report
