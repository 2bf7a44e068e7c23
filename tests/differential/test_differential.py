import pytest
from support import TESTS, import_nnx, python

from differential.trial import FAMILIES, failures, generate

pytestmark = pytest.mark.proofs


def seeds(family, quick, slow):
    marks = lambda seed: [pytest.mark.slow] if seed >= quick else []
    return [pytest.param(family, seed, marks=marks(seed)) for seed in range(quick + slow)]


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        *seeds("arrays", quick=8, slow=66),
        *seeds("linen", quick=1, slow=4),
        *seeds("nnx", quick=2, slow=9),
        *seeds("equinox", quick=1, slow=7),
    ],
)
def test_a_checked_program_behaves_as_the_plain_one(family, seed):
    if family == "nnx":
        import_nnx()
    found = failures(family, seed)
    assert not found, "\n\n".join(map(str, found))


@pytest.mark.slow
def test_on_eight_devices():
    run = python("-m", "differential", "meshes", 0, 24, cwd=TESTS)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_depends_only_on_its_seed(family):
    assert generate(family, 5) == generate(family, 5) != generate(family, 6)
