"""The transforms around a gradient. Each takes `f` and the weights, and gives what `f` gives: a dict of results."""

import jax
import jax.numpy as jnp
from jax import lax

from .blocks import mean


def copies(w, count):
    return jnp.broadcast_to(w, (count, *jnp.shape(w)))


def size_of_result(f):
    """A real scalar that depends on all of the result, with the result beside it."""

    def size(w):
        out = f(w)
        floats = [x for x in jax.tree.leaves(out) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return sum(mean(x).real for x in floats), out

    return size


def nothing(f, w):
    return f(w)


def vmap(f, w):
    return jax.vmap(f)(copies(w, 2))


def empty_vmap(f, w):
    return jax.vmap(f)(copies(w, 0))


def scan(f, w):
    return lax.scan(lambda _, w: (None, f(w)), None, copies(w, 2))[1]


def remat(f, w):
    return jax.checkpoint(f)(w)


def jvp(f, w):
    _, tangent, out = jax.jvp(size_of_result(f), (w,), (jnp.ones_like(w),), has_aux=True)
    return {**out, "tangent": tangent}


def linearize(f, w):
    _, linear, out = jax.linearize(size_of_result(f), w, has_aux=True)
    return {**out, "tangent": linear(jnp.ones_like(w))}


def grad(f, w):
    second, out = jax.grad(size_of_result(f), has_aux=True)(w)
    return {**out, "second": second}


TRANSFORMS = {f.__name__: f for f in (nothing, vmap, empty_vmap, scan, remat, jvp, linearize, grad)}
