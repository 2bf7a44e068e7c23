"""A library adds its own causes, from outside the package."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from support import BAD, GOOD, blames

import gradguard as gg
from gradguard.extend import Cause, Remedy, register

pytestmark = pytest.mark.proofs


def guarded_root(x, **params):
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


SAFE_ROOT = Remedy("tanks.safe_outflow", {lax.sqrt_p: guarded_root})


def head(level):
    return jnp.sqrt(2 * level)


def outflow(level):
    return 0.6 * head(level)


@jax.jit
def jitted_outflow(level):
    return 0.6 * jnp.sqrt(2 * level)


class Tank:
    def outflow(self, level):
        return 0.6 * jnp.sqrt(2 * level)


@pytest.mark.parametrize("function", [outflow, jitted_outflow, Tank().outflow], ids=["plain", "jitted", "method"])
def test_one_entry_gives_the_cause_and_a_proven_remedy(function):
    register(
        function,
        domain=Cause("The level is negative", "Take smaller steps."),
        singular=Cause("The tank is empty"),
        remedy=SAFE_ROOT,
    )

    def loss(x):
        return function(x).sum()  # culprit

    (empty,), (negative,) = gg.explain(loss)(BAD).findings, gg.explain(loss)(-GOOD).findings
    assert blames(empty) and "The tank is empty." in empty.cause
    assert empty.fix.startswith("Use tanks.safe_outflow here. Replayed with a stand-in for it: same loss")
    assert blames(negative) and "The level is negative." in negative.cause and "smaller steps" in negative.fix


def test_another_method_of_the_same_name_keeps_its_own_line():
    class Pipe:
        def outflow(self, level):
            return jnp.sqrt(level)  # culprit

    register(Tank.outflow, singular=Cause("The tank is empty"))
    assert blames(gg.explain(lambda x: Pipe().outflow(x).sum())(BAD).findings[0])


def test_a_remedy_that_does_not_help_is_not_offered():
    def speed(x):
        return jnp.sqrt(x)

    register(speed, remedy=Remedy("useless", {lax.sqrt_p: lambda x, **params: lax.sqrt(x)}))
    (finding,) = gg.explain(lambda x: speed(x).sum())(-GOOD).findings
    assert finding.operation == "speed" and "useless" not in finding.fix


def test_a_cause_holds_only_where_it_says():
    def log_odds(p):
        return jnp.log(p / (1 - p))

    impossible = Cause("It is impossible", primitive=lax.log_p, when=lambda odds: odds == 0)
    register(log_odds, domain=[Cause("It is certain", primitive=lax.div_p), impossible])
    for p, words in ((1.0, "It is certain."), (0.0, "It is impossible."), (2.0, "The logarithm is finite only")):
        assert words in gg.explain(lambda p: log_odds(p))(p).findings[0].cause


def test_a_deliberate_infinity_is_blamed_on_its_function():
    def arrival(speed):
        return jnp.where(speed > 0, 10.0 - speed, jnp.inf)

    def loss(x):
        times = arrival(x)  # culprit
        return jnp.sum(times * x)

    assert gg.explain(loss)(BAD).findings[0].operation == "*"
    register(arrival, infinity=Cause("It never arrives", "Mask those that stand still."))
    finding = gg.explain(loss)(BAD).findings[0]
    assert blames(finding) and "It never arrives." in finding.cause


def test_a_function_that_is_passed_in_keeps_its_own_line():
    def euler(field, y):
        return y + 0.1 * field(y)

    def decay(y):
        return -jnp.log(y)  # culprit

    register(euler, domain=Cause("The step is too long"))
    finding = gg.explain(lambda y: euler(decay, y).sum())(BAD).findings[0]
    assert blames(finding) and "logarithm" in finding.cause


@pytest.mark.slow
def test_a_primitive_gets_a_cause_and_a_repair():
    size_p = Primitive("size_of")
    size_p.def_impl(jnp.abs)
    size_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(size_p, mlir.lower_fun(jnp.abs, multiple_results=False))
    ad.defjvp2(size_p, lambda tangent, size, x: tangent * (x / size))
    register(size_p, singular=Cause("It has a corner at 0"), repair=jax.nn.relu)

    def loss(x):
        return size_p.bind(x).sum()

    finding = gg.explain(loss)(BAD).findings[0]
    assert "It has a corner at 0." in finding.cause and "gg.stabilize" in finding.fix
    assert jax.grad(gg.stabilize(loss))(BAD).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("operation", "options", "words"),
    [
        ("sqrt", {}, "Expected a function"),
        (Tank, {}, "pass the method"),
        (head, {"domain": "text"}, "domain must be a Cause"),
        (head, {"singular": Cause("It fails", primitive="sqrt")}, "such as jax.lax.sqrt_p"),
        (head, {"remedy": Remedy("safe", {"sqrt": abs})}, "from primitives"),
        (head, {"domain": Cause(3)}, "needs a sentence"),
        (head, {"remedy": Remedy("safe", {lax.sqrt_p: gg.safe_sqrt})}, "parameters too"),
        (head, {"repair": abs}, "only a primitive"),
    ],
)
def test_bad_arguments_are_named(operation, options, words):
    with pytest.raises(TypeError, match=words):
        register(operation, **options)


def with_jvp():
    @jax.custom_jvp
    def speed(x):
        return jnp.sqrt(x)

    @speed.defjvp
    def rule(primals, tangents):
        return speed(*primals), tangents[0] / (2 * jnp.sqrt(*primals))

    return speed


def with_jvps():
    speed = jax.custom_jvp(lambda x: jnp.sqrt(x))
    speed.defjvps(lambda tangent, result, x: tangent / (2 * result))
    return speed


def with_vjp():
    @jax.custom_vjp
    def speed(x):
        return jnp.sqrt(x)

    def forward(x):
        return jnp.sqrt(x), x

    def backward(x, cotangent):
        return (cotangent / (2 * jnp.sqrt(x)),)

    speed.defvjp(forward, backward)
    return speed


_inner_speed = with_vjp()


def around_a_custom_function():
    return lambda x: 2 * _inner_speed(x)


def with_a_decorator():
    def decorator(fun):
        @functools.wraps(fun)
        def wrapper(x):
            return fun(x)

        return wrapper

    @decorator
    def speed(x):
        return jnp.sqrt(x)

    return speed


@pytest.mark.parametrize("make", [around_a_custom_function, with_jvp, with_jvps, with_vjp, with_a_decorator])
def test_rules_and_decorators_are_a_part_of_their_function(make):
    speed = make()
    register(speed, domain=Cause("It is below ground", "Dig"), singular=Cause("It stands still"), remedy=SAFE_ROOT)

    def loss(x):
        return speed(x).sum()  # culprit

    (still,), (below,) = gg.explain(loss)(BAD).findings, gg.explain(loss)(-GOOD).findings
    assert blames(still) and "It stands still." in still.cause and "Use tanks.safe_outflow here." in still.fix
    assert blames(below) and "It is below ground." in below.cause and below.fix.startswith("Dig.")


@pytest.mark.parametrize("make", [with_jvp, with_vjp, with_a_decorator])
@pytest.mark.parametrize("is_differentiated", [False, True], ids=["loss", "step"])
@pytest.mark.parametrize(
    ("root", "helps"),
    [(gg.safe_sqrt, True), (jnp.sqrt, False), (lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), False)],
    ids=["safe", "same", "masked"],
)
def test_a_remedy_is_judged_by_its_own_slope(make, is_differentiated, root, helps):
    speed = make()
    register(speed, remedy=Remedy("tanks.other_speed", {lax.sqrt_p: lambda x, **params: root(x)}))

    def loss(x):
        return speed(x).sum()

    def step(x):
        return x - jax.grad(loss)(x)

    with pytest.raises(gg.GradientError) as caught:
        gg.checked(step)(BAD) if is_differentiated else gg.checked_grad(loss)(jnp.asarray(BAD))
    (finding,) = caught.value.report.findings
    assert ("tanks.other_speed" in finding.fix) == helps


@pytest.mark.slow
def test_a_rule_that_fails_on_its_own_gets_the_singular_cause():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    doubled.defjvp(lambda primals, tangents: (doubled(*primals), tangents[0] * (2 * primals[0] / primals[0])))
    register(doubled, domain=Cause("The value fails"), singular=Cause("The rule fails"))
    assert "The rule fails." in gg.explain(lambda x: doubled(x).sum())(BAD).findings[0].cause
