"""Safe primitives beside their twins, and `stabilize` beside plain JAX."""

import jax
import jax.numpy as jnp
from common import table
from workloads import WORKLOADS, paired_ratio

import gradguard as gg

TWINS = {
    name: getattr(jnp, name)
    for name in [
        "log",
        "log1p",
        "sqrt",
        "exp",
        "arcsin",
        "arccos",
        "arctanh",
        "arccosh",
        "divide",
        "power",
        "hypot",
        "arctan2",
    ]
}
TWINS |= {"rsqrt": jax.lax.rsqrt, "xlogy": jax.scipy.special.xlogy}


def primitive(name):
    count = 2 if name in ("divide", "power", "hypot", "arctan2", "xlogy") else 1
    args = list(jax.random.uniform(jax.random.key(0), (count, 1_000_000), minval=0.1, maxval=0.9) + (name == "arccosh"))
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: f(*args).sum(), range(count)))
    return paired_ratio(both(getattr(gg, f"safe_{name}")), both(TWINS[name]), args, 1.5)


def stabilized(name):
    loss, args = WORKLOADS[name]()
    return paired_ratio(jax.jit(jax.value_and_grad(gg.stabilize(loss))), jax.jit(jax.value_and_grad(loss)), args, 4)


rows = [[f"`safe_{name}`", primitive(name)] for name in TWINS]
table("Value and gradient of 1e6 elements, over the twin", ["primitive", "ratio"], rows)
table("A healthy step under `stabilize`, over plain JAX", list(WORKLOADS), [list(map(stabilized, WORKLOADS))])
