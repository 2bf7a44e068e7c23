"""Messages for what lies behind a fault."""

from ..evidence import NonFinite
from ..model import Finding


def add_root(finding: Finding, found: NonFinite) -> None:
    if root := found.root:
        finding.details["root"] = {"frames": [frame.to_dict() for frame in root.place.frames], "reason": root.reason}
