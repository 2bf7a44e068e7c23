"""The model-written and model-labelled ports in `cases/`."""

import pytest
from porting import assert_same_model, compared
from support import TESTS, blames, further, load

FOLDER = TESTS / "ports" / "cases"
QUICK = {"bidirectional_tagger", "patch_encoder", "residual_convnet"}


@pytest.mark.parametrize(
    "name", [path.stem if path.stem in QUICK else further(path.stem) for path in sorted(FOLDER.glob("*.py"))]
)
def test_a_port(name):
    port = load(name, FOLDER)
    report = compared(port.reference, port.model, port.candidate, *port.make_args(), argnums=port.ARGNUMS)
    if port.DIFFERS == "none":
        return assert_same_model(report)
    (finding,) = report.findings
    assert (finding.kind, finding.severity) == ("differs", "error") and blames(finding), report
    assert finding.details["reference_frames"], report
