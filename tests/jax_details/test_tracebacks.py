"""Canaries for `_jax/tracebacks.py`, `_jax/debug_info.py` and `_jax/source_files.py`."""

import inspect

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from jax import lax

from gradguard._jax import debug_info, source_files, tracebacks
from gradguard._jax.equations import bind, called_jaxpr, jaxpr_and_consts
from gradguard._jaxpr.identify.functions import library_calls
from gradguard._jaxpr.sites import all_sites
from gradguard._source.files import only_dispatches

X = np.arange(1, 3, dtype=np.float32)


def trace(fun, *args):
    return jaxpr_and_consts(jax.make_jaxpr(fun)(*args or [X]))[0]


def codes_of(eqn, frames=tracebacks.raw_frames):
    return [code for code, _ in frames(eqn.source_info.traceback)]


def file_of(fun):
    return inspect.getfile(inspect.unwrap(fun))


def test_a_traceback_gives_the_columns_of_an_expression():
    def fun(x):
        return [x, lax.sin(x)]

    traceback = trace(fun).eqns[0].source_info.traceback
    (frame,) = [frame for frame in tracebacks.raw_frames(traceback) if frame[0] is fun.__code__]
    line = fun.__code__.co_firstlineno + 1
    assert tracebacks.frame_position(traceback, *frame) == (line, 19, line, 29)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)])
def test_a_traceback_ends_where_its_jaxpr_began(wrap):
    inner = lambda x: lax.sin(x)
    outer = lambda x: wrap(inner)(x)
    (sin,) = [site.eqn for site in all_sites(trace(outer)) if site.name == "sin"]
    assert inner.__code__ in codes_of(sin) and outer.__code__ not in codes_of(sin)


def test_an_equation_can_be_given_the_line_and_scopes_of_another():
    original = jax.named_scope("inner")(lambda x: lax.sin(x))
    (eqn,) = trace(original).eqns
    own = lambda x: lax.cos(x)

    def fun(x):
        with jax.named_scope("outer"), tracebacks.traced_like(eqn, eqn.source_info.traceback):
            return bind(eqn, [x]), tracebacks.call_with_own_lines(own, x)

    copied, cleared = trace(fun).eqns
    assert codes_of(copied) == codes_of(eqn)
    assert tracebacks.scope_names(copied.source_info.name_stack) == ["outer", "inner"]
    assert codes_of(cleared, tracebacks.own_frames)[-1] is own.__code__


def test_the_scopes_of_a_derivative_tell_its_passes_apart():
    sites = list(all_sites(trace(jax.grad(lambda x: jax.checkpoint(lambda x: lax.sin(lax.exp(x)))(x).sum()))))
    assert all(site.differentiated for site in sites if site.name == "sin")
    assert {site.transposed for site in sites if site.name == "mul"} == {True}
    # The exponential runs in the forward pass, and again in the backward one.
    assert [site.transposed for site in sites if site.name == "exp"] == [False, False]


def test_a_custom_call_is_known_by_its_traceback():
    with_jvp, with_vjp = jax.custom_jvp(lax.sin), jax.custom_vjp(lax.sin)
    with_jvp.defjvps(lambda t, out, x: t)
    with_vjp.defvjp(lambda x: (x, None), lambda _, g: (g,))
    eqns = trace(lambda x: lax.sin(with_vjp(with_jvp(x)))).eqns
    assert [tracebacks.is_custom_call(eqn.source_info.traceback) for eqn in eqns] == [True, True, False]


def test_a_jaxpr_names_its_function():
    def block(weights, bias):
        return weights + bias

    body = jaxpr_and_consts(called_jaxpr(trace(jax.jit(block), X, X).eqns[0])[0])[0]
    assert debug_info.definition_of(body) == (__file__, block.__code__.co_firstlineno, "block")
    assert debug_info.is_traced_from(body, block.__code__) and debug_info.is_jitted_body(body)
    assert debug_info.argument_names_of(body) == ["weights", "bias"]
    assert not debug_info.takes_closed_over(body) and not debug_info.is_recomputation(body)


def test_a_custom_call_shows_that_it_closes_over_an_array():
    def fun(x, table):
        scaled = jax.custom_jvp(lambda x: x * table)
        scaled.defjvps(lambda t, out, x: t)
        return scaled(x)

    assert debug_info.takes_closed_over(jaxpr_and_consts(called_jaxpr(trace(fun, X, X).eqns[0])[0])[0])


def test_jaxs_files_are_told_apart():
    from jax.experimental import ode

    assert all(source_files.is_jax(file_of(fun)) for fun in (jnp.linalg.norm, lax.scan, jax.nn.softmax))
    assert not source_files.is_jax(file_of(ode.odeint))
    assert source_files.is_random(file_of(jax.random.normal)) and not source_files.is_random(file_of(jnp.sin))
    assert source_files.is_custom_derivatives(file_of(jax.custom_gradient))


@pytest.mark.parametrize(
    ("fun", "computing"),
    [
        (lambda x: jax.vmap(jnp.linalg.norm)(x[None]), "norm"),
        (lambda x: jax.tree.map(jax.nn.softmax, x), "softmax"),
        (lambda x: x.std(), "std"),
    ],
)
def test_functions_that_only_pass_a_call_on_are_known(fun, computing):
    """The outermost function of JAX's that computes anything is the one that the user has asked for."""
    site = next(site for site in all_sites(trace(fun)) if site.name == "reduce_sum")
    assert next(call.name for call in library_calls(site) if not only_dispatches(call.file)).strip("_") == computing


def test_a_vmap_shows_in_a_traceback():
    (eqn,) = trace(jax.vmap(jax.vmap(lax.sin)), X[None]).eqns
    assert sum(map(source_files.is_vmapped_function, codes_of(eqn))) == 2


@pytest.mark.parametrize("fun", [jax.scipy.special.gamma, jnp.sinc, jax.nn.softplus, lax.erf_inv])
def test_a_numerical_function_is_found_by_its_name(fun):
    assert inspect.unwrap(fun) in map(inspect.unwrap, source_files.numerical_functions_named(fun.__name__))
