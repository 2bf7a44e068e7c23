import warnings

import jax
import jax.numpy as jnp
import pytest

import gradguard as gg
from gradguard._checked.selection import Selector

NAMES = ["params['a']", "params['ab']", "params['b'].a[1]", "params['b'].a[10]", 'params["it\'s"]', "params['x/y']"]


@pytest.mark.parametrize(
    ("selection", "chosen"),
    [
        ("a", [0, 2, 3]),
        ("1", [2]),
        ("it's", [4]),
        ("params", range(6)),
        ("y", [5]),  # no whole part, so a substring
        ("['a", [0, 1]),
        (["ab", "[1"], [1, 2, 3]),
        (True, range(6)),
        ((), []),
        (lambda name: name.endswith("0]"), [3]),
    ],
)
def test_a_whole_part_comes_before_a_substring(selection, chosen):
    selected = Selector(selection, "frozen").among(lambda: NAMES)
    assert [i for i, name in enumerate(NAMES) if selected(name)] == list(chosen)


def test_naming_one_leaf_leaves_the_others_checked():
    loss, params = lambda params: params["a"] + jnp.floor(params["b"]), {"a": 1.0, "b": 0.5}
    assert gg.explain(loss, frozen="a")(params).findings[0].leaves == ["params['b']"]
    assert gg.checked_grad(loss, frozen="a", min_norm=0, on_fault="status")(params)[1].failed() == ["params['b']"]
    step = gg.checked(lambda x: {"t": 1 / x, "y": 1 / x}, allow_inf="t", on_fault="status")
    assert step(jnp.float32(0))[1].failed() == ["output['y']"]


@pytest.mark.parametrize(
    "make",
    [
        lambda f: gg.explain(f, frozen="bais"),
        lambda f: gg.checked_grad(f, frozen=["bias", "bais"]),
        lambda f: jax.jit(gg.checked(f, allow_inf="bais")),
    ],
)
def test_a_name_that_matches_nothing_warns_once(make):
    fun = make(lambda params: params["bias"] ** 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fun({"bias": 1.0}), fun({"bias": 2.0})
    (warning,) = caught
    assert warning.category is gg.GradientWarning and "'bais' matches nothing" in str(warning.message)
