"""Opening the file that `gradguard show` or `gradguard fix` is given."""

from typing import Any

from .._report import Report
from .._report.storage.reading import MAX_JSON_BYTES


def read_report(path: str) -> Report:
    """Read a JSON report, or the report in a capture."""
    with open(path, "rb") as file:
        start = file.read(2)
        if start == b"PK":  # a zip file
            return _capture_report(path)
        # With `start`, this is just enough of a huge file to have it refused.
        return Report.from_json(start + file.read(MAX_JSON_BYTES))


def _capture_report(path: str) -> Report:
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
