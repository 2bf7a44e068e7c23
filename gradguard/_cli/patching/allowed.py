"""The lines and the outputs in which the user has said that a NaN is meant."""

import argparse
import linecache
import re
import types
from collections.abc import Iterable
from pathlib import PurePath
from traceback import walk_stack
from typing import Any

from ..._report import Finding, Frame

_COMMENT = re.compile(r"#\s*gradguard:\s*allow\b")
_LINE = re.compile(r"(.+):(\d+)")


def _rule(text: str) -> str:
    if not (_LINE.fullmatch(text) or text.startswith("output")):
        raise argparse.ArgumentTypeError(
            f"expected a line, such as train.py:12, or an output, such as output[1], but got {text!r}"
        )
    return text


ALLOW_OPTION: dict[str, Any] = {
    "action": "append",
    "default": [],
    "type": _rule,
    "metavar": "WHERE",
    "help": "let a NaN pass at a line, such as train.py:12, or in a jitted function's output, such as output[1]",
}


class AllowList:
    """Where a NaN may pass: by rules such as `train.py:12` or `output[1]`, and by `# gradguard: allow` comments."""

    def __init__(self, rules: Iterable[str] = ()) -> None:
        lines = {rule: _LINE.fullmatch(rule) for rule in rules}
        self._lines = [(PurePath(line[1]).parts, int(line[2])) for line in lines.values() if line]
        self._outputs = [rule for rule, line in lines.items() if not line]

    def covers_output(self, name: str) -> bool:
        """Whether an output is allowed. The rule `output[1]` also covers `output[1]['energy']`."""
        return any(name == rule or name.startswith((f"{rule}[", f"{rule}.")) for rule in self._outputs)

    def line_of(self, finding: Finding) -> Frame | None:
        """The allowed line on a fault's stack, if there is one. So allowing a call allows all that happens in it."""
        inside = map(Frame.from_dict, finding.details.get("library_frames", ()))
        return next(filter(self._covers, [*finding.frames, *inside]), None)

    def covers_call(self, innermost: types.FrameType) -> bool:
        """Whether an allowed line is on a live Python stack.

        A finding has only the stack at which its step was traced, and the step may be called from another line later.
        """
        places = ((frame.f_code.co_filename, line) for frame, line in walk_stack(innermost))
        return any(self._covers(Frame(file, line, "", linecache.getline(file, line))) for file, line in places if line)

    def _covers(self, frame: Frame) -> bool:
        parts = PurePath(frame.file).parts
        is_listed = any(line == frame.line and parts[-len(path) :] == path for path, line in self._lines)
        return is_listed or _COMMENT.search(frame.source) is not None
