import tomllib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_same, python

import gradguard as gg
from gradguard._jax.meshes import current_mesh
from gradguard._jax.versions import NEWEST_TESTED, warn_if_untested


def warnings_for(version):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warn_if_untested(version)
    return caught


@pytest.mark.parametrize("version", ["0.7.2", "0.9.0.1", NEWEST_TESTED, f"{NEWEST_TESTED}.dev20260101"])
def test_a_tested_jax_gets_no_warning(version):
    assert warnings_for(version) == []


def test_any_later_release_gets_a_warning():
    major, minor, patch = map(int, NEWEST_TESTED.split("."))
    for version in (f"{major}.{minor}.{patch + 1}", f"{major}.{minor + 1}.0.dev20270101", f"{major + 1}.0.0rc1"):
        (warning,) = warnings_for(version)
        assert warning.category is gg.GradientWarning
        assert version in str(warning.message) and NEWEST_TESTED in str(warning.message)


@pytest.mark.parametrize("action", [pytest.param("always", marks=pytest.mark.slow), "error"])
def test_a_newer_jax_is_warned_of_once_and_still_checked(action):
    code = """
import gradguard as gg, jax
jax.__version__ = "99.0.0"
for _ in range(2):
    print(jax.jit(gg.checked_grad(jax.numpy.sqrt))(4.0))
gg.explain, gg.testing, gg.extend
"""
    run = python("-W", f"{action}::RuntimeWarning", "-c", code)
    assert run.stdout.split() == ["0.25", "0.25"] and run.returncode == 0, run.stderr
    assert run.stderr.count("this is jax 99.0.0") == 1


def test_the_manual_and_ci_name_the_supported_versions():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(requirement.split(">=") for requirement in requirements)
    assert f"jax {floors['jax']} to {NEWEST_TESTED}" in (ROOT / "docs" / "reference/limits.md").read_text()
    ci = (ROOT / ".ci" / "steps.sh").read_text()
    assert [name for name in ("jax", "optax", "chex") if f"{name}=={floors[name]}" not in ci] == []


def test_the_current_mesh_is_read_and_left_in_place():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")
    assert current_mesh().empty
    with jax.set_mesh(mesh):
        assert [current_mesh(), current_mesh()] == [mesh, mesh]
    assert current_mesh().empty and jax.sharding.get_abstract_mesh().empty


def test_a_loop_counter_keeps_its_dtype_in_64_bits():
    def total(x):
        return jax.lax.fori_loop(0, 3, lambda i, so_far: so_far + x[i], 0.0)

    assert_same(gg.in_float64(total)(jnp.arange(3.0)), total(jnp.arange(3.0)))


def test_a_constant_result_comes_back_as_an_array():
    constants = gg.checked(lambda x: (x, jnp.float32(2), jnp.int32(3)), on_fault="status")

    @jax.jit
    def step(x):
        (_, *results), _ = constants(x)
        return [-result.sum() for result in results]

    assert step(1.0) == [-2, -3]


@pytest.mark.skipif(jax.config.values.get("jax_pmap_shmap_merge", True), reason="this pmap is a shard_map")
@pytest.mark.parametrize(
    "transform",
    [lambda f: jax.grad(gg.stabilize(f)), gg.in_float64, gg.simulate_precision],
    ids=["stabilize", "64", "16"],
)
def test_what_cannot_enter_a_classic_pmap_names_the_version_that_it_needs(transform):
    with pytest.raises(NotImplementedError, match="jax 0.8"):
        transform(lambda x: jax.pmap(jnp.sin)(x).sum())(jnp.ones((1, 2)))
