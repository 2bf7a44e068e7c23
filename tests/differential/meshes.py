"""Gradients on eight devices."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

from .blocks import BLOCKS, FAULTS, draw_fault
from .forms import draw_form
from .observe import deleted

DEVICES = 8
STYLES = ("auto", "explicit", "grad in shard_map", "grad of shard_map", "pmap")
SHARDABLE_BLOCKS = ("elementwise", "scan", "cond", "custom_jvp", "custom_vjp", "remat", "inner_jit")


@dataclasses.dataclass(frozen=True)
class MeshProgram:
    form: str
    policy: str
    fault: str | None
    style: str
    width: int
    dtype: str
    blocks: list[str]
    sharded_weights: bool
    jit: bool
    donate: bool

    calls = 2

    @classmethod
    def draw(cls, rng):
        form, policy = draw_form(rng)
        style = rng.choice(STYLES)
        jit = style not in ("auto", "explicit") or rng.random() < 0.8
        return cls(
            form=form,
            policy=policy,
            fault=draw_fault(rng) if form != "stabilize" else None,
            style=style,
            width=rng.choice([2, 8, 4096, 32768, 65536]),
            dtype=rng.choice(["float32", "float32", "bfloat16"]),
            blocks=rng.choices(SHARDABLE_BLOCKS, k=rng.randint(1, 2)),
            sharded_weights=style in ("auto", "explicit") and rng.random() < 0.5,
            jit=jit,
            donate=jit and rng.random() < 0.4,
        )

    def make_step(self, form, count_trace, mesh):
        def loss(w, x):
            count_trace()
            h = start = w * x
            for name in self.blocks:
                h = BLOCKS[name](h)
            value = jnp.mean(h.astype(jnp.float32) ** 2)
            return value + FAULTS[self.fault](start) if self.fault else value

        mean_loss = lambda w, x: lax.pmean(loss(w, x), "data")
        in_specs = (P(), P("data"))
        if self.style == "grad of shard_map":
            sharded = jax.shard_map(mean_loss, mesh=mesh, in_specs=in_specs, out_specs=P())
            return form.gradient(jax.value_and_grad, sharded, True)
        if self.style == "grad in shard_map":
            gradient = form.gradient(jax.value_and_grad, mean_loss, True)
            return jax.shard_map(gradient, mesh=mesh, in_specs=in_specs, out_specs=P())
        return form.gradient(jax.value_and_grad, mean_loss if self.style == "pmap" else loss, True)

    def start(self, form, count_trace):
        axis_type = AxisType.Explicit if self.style == "explicit" else AxisType.Auto
        mesh = jax.make_mesh((DEVICES // 2, 2), ("data", "model"), axis_types=(axis_type, axis_type))
        step = form.inside_jit(self.make_step(form, count_trace, mesh))
        donated = (0,) if self.donate else ()
        if self.style == "pmap":
            step = jax.pmap(step, "data", donate_argnums=donated)
        elif self.jit:
            step = jax.jit(step, donate_argnums=donated)
        step = form.around_jit(step)

        def call():
            w = np.linspace(0.25, 1, self.width).astype(jnp.dtype(self.dtype))
            x = np.outer(np.linspace(0.5, 1, DEVICES), np.ones(self.width)).astype(w.dtype)
            if self.style == "pmap":
                args = jax.pmap(lambda x: (jnp.asarray(w), x))(x)
                return {**step(*args), "deleted": deleted(args)}
            specs = (P("model") if self.sharded_weights else P(), P("data"))
            args = [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip((w, x), specs)]
            with jax.set_mesh(mesh):
                return {**step(*args), "deleted": deleted(args)}

        return call
