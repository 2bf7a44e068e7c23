"""The time of a whole audit, of a large sweep, and of the import."""

import compileall
import sys
import time

import jax
import jax.numpy as jnp
from common import apart, seconds, table
from workloads import paired_ratio

if sys.argv[1:]:
    import chex  # noqa: F401
    import equinox  # noqa: F401
    import optax  # noqa: F401
    import rich  # noqa: F401

    start = time.perf_counter()
    from gradguard import checked  # noqa: F401

    print(time.perf_counter() - start)
    sys.exit()

import bug_hunt
from flowsheet import conversion

import gradguard as gg

compileall.compile_dir(gg.__path__[0], quiet=1)  # as pip does
jax.block_until_ready(bug_hunt.make(0))
audit = seconds(lambda: [check.status for check in bug_hunt.audit(None).checks])
names, bounds = ("k0", "E_over_R", "V", "T", "F"), ((5e5, 2e6), (4e3, 6e3), (1, 20), (250, 500), (0.01, 2))
points = {
    name: jax.random.uniform(jax.random.key(i), (1_000_000,), jnp.float32, *pair)
    for i, (name, pair) in enumerate(zip(names, bounds))
}
bare = jax.jit(jax.vmap(jax.value_and_grad(lambda point: conversion(**point))))
sweep = paired_ratio(lambda points: gg.sweep(conversion, samples=points).values, bare, [points], 4)
columns = [
    "audit of the bug hunt's MLP, s",
    "sweep of 1e6 points over a bare `vmap`",
    "import beyond the dependencies, s",
]
table("Before a run", columns, [[audit, sweep, float(apart(__file__, "import")[0])]])
