"""Safe primitives beside their twins, and `stabilize` beside plain JAX."""

import time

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


def compiled_step(width, wrap):
    """The scratch memory over the gradient's size, and the CPU time to trace and compile, for eight tanh layers."""

    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    weights, x = [jax.ShapeDtypeStruct((width, width), "float32")] * 8, jax.ShapeDtypeStruct((32, width), "float32")
    start = time.process_time()
    memory = jax.jit(jax.grad(wrap(loss))).lower(weights, x).compile().memory_analysis()
    return memory.temp_size_in_bytes / memory.output_size_in_bytes, time.process_time() - start


rows = [[f"`safe_{name}`", primitive(name)] for name in TWINS]
table("Value and gradient of 1e6 elements, over the twin", ["primitive", "ratio"], rows)
table("A healthy step under `stabilize`, over plain JAX", list(WORKLOADS), [list(map(stabilized, WORKLOADS))])
rows = [[width, *compiled_step(width, lambda loss: loss), *compiled_step(width, gg.stabilize)] for width in (64, 1024)]
table("Compiling a step", ["width", "scratch, plain", "seconds, plain", "scratch, `stabilize`", "seconds"], rows)
