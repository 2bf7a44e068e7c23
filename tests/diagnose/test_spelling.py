"""A diagnosis goes by the function that is called, and not by how the call is written."""

import functools

import jax
import jax.numpy as jnp
import pytest
from support import BAD, GOOD, blames

import gradguard as gg

pytestmark = pytest.mark.proofs


def first_finding(f, x):
    def loss(x):
        y = f(x)  # culprit
        return jnp.sum(y * jnp.arange(jnp.size(y))[::-1].reshape(jnp.shape(y)) + y)

    return gg.explain(loss)(x).findings[0]


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (jnp.linalg.norm, 0 * GOOD, "A norm has no slope"),
        (functools.partial(jnp.std, axis=0), 0 * GOOD, "The entries are all equal"),
        (jnp.log10, -GOOD, "finite only above 0"),
        (functools.partial(jax.ops.segment_max, segment_ids=jnp.array([0, 1]), num_segments=3), GOOD, "is empty"),
        (jax.nn.hard_tanh, GOOD + 1, "at its bound"),
        (functools.partial(jnp.clip, min=0.0), -GOOD, "at its bound"),
        (jax.nn.softmax, GOOD[:, None], "axis of size 1"),
    ],
)
def test_a_function_is_known_under_any_name(function, x, words):
    finding = first_finding(function, x)
    assert blames(finding) and words in f"{finding.cause} {finding.fix}", finding


def test_a_name_alone_means_nothing():
    norm = jnp.sqrt

    def loss(x):
        return norm(x**2).sum()

    assert "Use gg.safe_sqrt here" in gg.explain(loss)(BAD).findings[0].fix


def test_a_where_and_a_softmax_under_other_names():
    pick, weigh = jnp.where, jax.nn.softmax

    def masked(x):
        return pick(x > 0, jnp.sqrt(x), 0).sum()

    def attention(x):
        return weigh(pick(x > 9, x, -jnp.inf))[0]

    assert "masked_by" in gg.explain(masked)(BAD).findings[0].details
    assert "gg.safe_softmax here" in gg.explain(attention)(GOOD).findings[0].fix


def test_without_source_text_a_slope_is_named_after_its_own_operation():
    scope = {"jnp": jnp}
    exec("def loss(x):\n    return jnp.sqrt(x).sum()", scope)
    finding = gg.explain(scope["loss"])(BAD).findings[0]
    assert finding.operation == "sqrt" and "sqrt got 0.0" in finding.cause
