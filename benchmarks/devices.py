"""A healthy data-parallel step on 8 devices: virtual ones, unless there are accelerators."""

import jax
from common import table
from workloads import WORKLOADS, paired_ratio

import gradguard as gg

jax.config.update("jax_num_cpu_devices", 8)
mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
row = []
for workload in WORKLOADS.values():
    loss, (params, *batch) = workload()
    args = (
        jax.device_put(params, jax.NamedSharding(mesh, jax.P())),
        *jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data"))),
    )
    row.append(paired_ratio(jax.jit(gg.checked_value_and_grad(loss)), jax.jit(jax.value_and_grad(loss)), args, 6))
table(f"`checked_value_and_grad` over plain JAX, on {jax.device_count()} devices", list(WORKLOADS), [row])
