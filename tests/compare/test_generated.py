import pytest
from compare.generated_pairs import generate

import gradguard as gg

FURTHER = [pytest.mark.slow, pytest.mark.matrix]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=FURTHER if seed >= 4 else []) for seed in range(24)])
def test_a_slip_is_told_from_a_harmless_rewrite(seed, tmp_path):
    pair = generate(seed, tmp_path)
    report = gg.compare(*pair.programs(), argnums=pair.argnums)(*pair.args)
    verdict, context = pair.judge(report), f"{pair}\n{report}"
    if pair.line:
        assert verdict["differs"], context
        assert verdict["exact"] or not verdict["confirmed"], context
    else:
        assert not verdict["accused"], context


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=FURTHER) for seed in range(24)])
def test_the_label_holds_in_64_bits(seed, tmp_path):
    pair = generate(seed, tmp_path)
    assert pair.is_rightly_labelled(), f"{pair}; the gap is {pair.true_gap():.1e}"
