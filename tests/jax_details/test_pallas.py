"""A kernel is run again with its memory set, which changes private parameters of `pallas_call`."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import gradguard as gg

ROWS, TOTAL = pl.BlockSpec((8, 4), lambda i: (i, 0)), pl.BlockSpec((4,), lambda i: (0,))


def call(kernel, x, steps, out=ROWS, **options):
    like = jax.ShapeDtypeStruct(x.shape if out is ROWS else (4,), x.dtype)
    return pl.pallas_call(kernel, like, grid=(steps,), in_specs=[ROWS], out_specs=out, interpret=True, **options)(x)


def found(kernel, rows, steps, out=ROWS, **options):
    x = jnp.ones((rows, 4)).at[:, 0].set(0)
    return gg.explain(lambda x: call(kernel, x, steps, out, **options), argnums=None)(x).findings[0]


def double(x, y):
    y[...] = 2 * x[...]


def accumulate(x, y):
    y[...] += x[...].sum(0)


def total(x, y):
    @pl.when(pl.program_id(0) == 0)
    def start():
        y[...] = jnp.zeros(4)

    accumulate(x, y)


def through_scratch(x, y, scratch):
    accumulate(x, scratch)
    y[...] = scratch[...]


def test_rows_that_a_backward_kernel_never_writes():
    twice = jax.custom_vjp(lambda x: 2 * x)
    twice.defvjp(lambda x: (2 * x, None), lambda _, dy: (call(double, dy, len(dy) // 8),))
    finding = gg.explain(lambda x: twice(x).sum())(jnp.ones((20, 4))).findings[0]
    assert "[16:20, :]" in finding.cause and "No step of the grid writes" in finding.cause and "pl.cdiv" in finding.fix


def test_memory_that_is_read_before_it_is_set():
    assert "reads its output before" in found(accumulate, 16, 2, TOTAL).cause
    assert found(total, 20, 3, TOTAL).details["unset_memory"] == "padding"


def test_a_scratch_buffer():
    tpu = pytest.importorskip("jax.experimental.pallas.tpu")
    finding = found(through_scratch, 16, 2, TOTAL, scratch_shapes=[tpu.VMEM((4,), jnp.float32)])
    assert finding.details["unset_memory"] == "scratch"


def test_a_nan_that_the_kernel_computes_is_not_put_down_to_its_memory():
    def root(x, y):
        y[...] = jnp.sqrt(x[...] - 1)

    finding = found(root, 20, 3)
    assert "unset_memory" not in finding.details and "may have computed" in finding.cause
