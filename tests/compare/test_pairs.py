"""The labelled pairs in `pairs/`. Those that need several devices run in a process that has them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TESTS, blames, load, pytest_on_devices

import gradguard as gg

FOLDER = TESTS / "compare" / "pairs"
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.py"))}
ON_DEVICES = [name for name, source in SOURCES.items() if re.search("^DEVICES =", source, re.MULTILINE)]
QUICK = {"flat_adamw", "pallas_rms_norm", "segment_messages", "sharded_momentum_step", "replicated_gradient"}
# The marked line is among the suspects, but isn't the first.
LATER_SUSPECT = {
    "halo_exchange",
    "pallas_blocked_matmul",
    "repeated_heads",
    "rotary_layouts",
    "scan_layers",
    "tensor_parallel_bias",
}


def marked(names):
    return [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow, pytest.mark.matrix]) for name in names]


def check_pair(name):
    pair = load(name, FOLDER)
    report = gg.compare(pair.reference, pair.candidate, argnums=pair.ARGNUMS)(*pair.make_args())
    if pair.DIFFERS == "none":
        assert not report.findings, report
        assert [check.status for check in report.checks] == ["passed", "passed"]
        return
    finding = report.findings[0]
    assert finding.kind == ("inaccurate" if pair.DIFFERS == "rounding" else "differs"), report
    if name in LATER_SUSPECT:
        assert any(frame["source"].endswith("# culprit") for frame in finding.details["suspects"]), report
    else:
        # A line inside a derivative rule may stand above the line that calls it.
        assert blames(finding, depth=3 if "custom_vjp" in SOURCES[name] else 1), report
    assert gg.Report.from_json(report.to_json()).text() == report.text()


@pytest.mark.parametrize("name", marked(name for name in SOURCES if name not in ON_DEVICES))
def test_a_pair(name):
    check_pair(name)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("name", ON_DEVICES)
def test_a_sharded_pair(name):
    check_pair(name)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_shard_and_the_number_of_devices():
    def compared(reference, body, out_specs):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("d",))
        candidate = jax.shard_map(body, mesh=mesh, in_specs=jax.P("d"), out_specs=out_specs)
        return gg.compare(reference, candidate, argnums=None)(jnp.sin(jnp.arange(24.0)).reshape(8, 3)).findings[0]

    def uneven(x):
        return x * (2.5 + (jax.lax.axis_index("d") == 2))  # culprit

    finding = compared(lambda x: 2.5 * x, uneven, jax.P("d"))
    assert blames(finding) and finding.details["shard"] == {"d": 2}
    finding = compared(lambda x: jnp.mean(x**2, 0), lambda x: jax.lax.psum(jnp.mean(x**2, 0), "d"), jax.P())
    assert finding.details["factor"] == 4 and "the number of devices" in finding.cause


@pytest.mark.slow
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.matrix)])
def test_the_sharded_pairs_on_four_devices(quick):
    tests = [f"{__file__}::test_a_sharded_pair[{name}]" for name in ON_DEVICES if (name in QUICK) == quick]
    tests += [f"{__file__}::test_the_shard_and_the_number_of_devices"] if quick else []
    assert f"{len(tests)} passed" in pytest_on_devices(4, *tests)
