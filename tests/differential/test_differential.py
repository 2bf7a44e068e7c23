import random

import pytest
from support import TESTS, import_nnx, python

from differential.failures import FAMILIES, failures, generate
from differential.side_effects import Loop


def seeds(family, quick, slow, matrix):
    """How many run in the README's command, besides those in `.ci/run`, and besides those in `.ci/matrix`."""
    marks = [[]] * quick + [[pytest.mark.slow]] * slow + [[pytest.mark.slow, pytest.mark.matrix]] * matrix
    return [pytest.param(family, seed, marks=own) for seed, own in enumerate(marks)]


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *seeds("arrays", quick=6, slow=2, matrix=66),
        *seeds("linen", quick=1, slow=1, matrix=3),
        *seeds("nnx", quick=2, slow=2, matrix=7),
        *seeds("equinox", quick=1, slow=2, matrix=5),
    ],
)
def test_a_checked_program_behaves_as_the_plain_one(family, seed):
    if family == "nnx":
        import_nnx()
    found = failures(family, seed)
    assert not found, "\n\n".join(map(str, found))


@pytest.mark.proofs
@pytest.mark.parametrize(("family", "seed"), seeds("loops", quick=3, slow=1, matrix=52))
def test_no_side_effect_is_repeated(family, seed, tmp_path_factory):
    loop = Loop.draw(seed, random.Random(f"{family} {seed}"))
    plain, _ = loop.run(tmp_path_factory.mktemp("plain"), is_checked=False)
    checked, reports = loop.run(tmp_path_factory.mktemp("checked"), is_checked=True)
    assert checked == plain, loop
    errors = [report.findings[0] for report in reports if not report.ok]
    assert bool(errors) == (loop.fault in ("batch", "slope")) and all(each.frames for each in errors[:1]), loop


@pytest.mark.parametrize("seeds", [(0, 2), (2, 24)])
@pytest.mark.matrix
def test_on_eight_devices(seeds):
    run = python("-m", "differential", "meshes", *seeds, cwd=TESTS)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_depends_only_on_its_seed(family):
    assert generate(family, 5) == generate(family, 5) != generate(family, 6)
