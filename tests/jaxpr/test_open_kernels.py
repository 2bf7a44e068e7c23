"""A `pallas_call` is written out as plain operations. This also shows if JAX changes the call's private parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from gradguard._float64.widen import widened
from gradguard._jax.config import enable_x64
from gradguard._jax.pallas import is_ref
from gradguard._jaxpr.flat import lower
from gradguard._jaxpr.rewrite.open_kernels import has_kernels, with_kernels_opened
from gradguard._jaxpr.sites import all_sites

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
ROWS = pl.BlockSpec((2, 4), lambda i: (i, 0))
TOTAL = pl.BlockSpec((4,), lambda i: (0,))


def call(kernel, *args, shape=X.shape, **options):
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, jnp.float32), interpret=True, **options)(*args)


def by_rows(kernel, x, out_specs=ROWS, **options):
    return call(kernel, x, grid=(3,), in_specs=[ROWS], out_specs=out_specs, **options)


def opened(fun, *args):
    """The jaxpr of `fun` with its kernels opened, and the values of its inputs."""
    jaxpr, consts = lower(lambda *args: jax.tree.leaves(fun(*args)), args)
    values = [*consts, *args]
    jaxpr, consts = lower(with_kernels_opened(jaxpr), values)
    return jaxpr, [*consts, *values]


def run(jaxpr, values):
    return jax.jit(with_kernels_opened(jaxpr))(*values)


def sine(x, y):
    y[...] = jnp.sin(x[...])


def numbered(x, y):
    y[...] = x[...] + 10 * pl.program_id(0) + pl.program_id(1) / pl.num_programs(1)


def no_grid(x):
    return call(sine, x)


def two_axes(x):
    tile = pl.BlockSpec((2, 2), lambda i, j: (i, j))
    return call(numbered, x, grid=(3, 2), in_specs=[tile], out_specs=pl.BlockSpec((2, 2), lambda i, j: (2 - i, j)))


def vmapped(x):
    return jax.vmap(two_axes, in_axes=1)(jnp.stack([x, 2 * x], 1))


def squeezed(x):
    row = pl.BlockSpec((None, 4), lambda i: (i, 0))
    return call(sine, x, grid=(6,), in_specs=[row], out_specs=row)


def past_the_end(x):
    def kernel(x, y):
        y[...] = x[...] + x[...].sum(0)

    rows = pl.BlockSpec((4, 4), lambda i: (i, 0))
    return call(kernel, x, grid=(2,), in_specs=[rows], out_specs=rows)


def rows_never_written(x):
    return call(sine, x, grid=(2,), in_specs=[ROWS], out_specs=ROWS)


def overlapping_windows(x):
    def kernel(x, y):
        y[...] = x[1:] - x[:-1]

    window = pl.BlockSpec((pl.Element(3, (1, 0)), pl.Element(4)), lambda i: (2 * i, 0))
    return call(kernel, x, grid=(3,), in_specs=[window], out_specs=ROWS)


def accumulated(x):
    def kernel(x, y):
        @pl.when(pl.program_id(0) == 0)
        def start():
            y[...] = jnp.zeros(4, jnp.float32)

        y[...] += jnp.exp(x[...]).sum(0)

    return by_rows(kernel, x, TOTAL, shape=(4,))


def loops(x):
    def kernel(x, y):
        step = pl.program_id(0)

        def row(i, total):
            total += x[pl.ds(pl.multiple_of(i, 1), 1), :] * step
            y[pl.ds(i, 1), :] = total
            return total

        y[...] = x[...]
        total = lax.fori_loop(0, 2, row, jnp.zeros((1, 4), jnp.float32))
        lax.fori_loop(0, step, row, total)  # a `while` loop

    return by_rows(kernel, x)


def masked(x):
    triton = pytest.importorskip("jax.experimental.pallas.triton", reason="newer JAX has no Triton backend")

    def kernel(x, y):
        rows = pl.ds(4 * pl.program_id(0), 4)
        inside = (4 * pl.program_id(0) + jnp.arange(4) < 6)[:, None] & jnp.ones((4, 4), bool)
        block = triton.load(x.at[rows, :], mask=inside, other=0.0)
        triton.store(y.at[rows, :], block + block.sum(0), mask=inside)

    return call(kernel, x, grid=(2,))


def scratch(x):
    def kernel(x, y, total):
        @pl.when(pl.program_id(0) == 0)
        def start():
            total[...] = jnp.zeros((2, 4), jnp.float32)

        total[...] += x[...]
        y[...] = total[...]

    return by_rows(kernel, x, scratch_shapes=[tpu.VMEM((2, 4), jnp.float32)])


def scoped(x):
    def kernel(x, y):
        def body(temporary):
            temporary[...] = x[...] + 1
            y[...] = temporary[...] ** 2

        pl.run_scoped(body, tpu.VMEM((2, 4), jnp.float32))

    return by_rows(kernel, x)


def prefetched(x):
    def kernel(order, x, y):
        y[...] = x[...] * order[pl.program_id(0)]

    chosen, rows = pl.BlockSpec((2, 4), lambda i, order: (order[i], 0)), pl.BlockSpec((2, 4), lambda i, _: (i, 0))
    spec = tpu.PrefetchScalarGridSpec(1, grid=(3,), in_specs=[chosen], out_specs=rows)
    return call(kernel, jnp.array([2, 0, 1], jnp.int32), x, grid_spec=spec)


def aliased(x):
    return call(sine, x, grid=(2,), in_specs=[ROWS], out_specs=ROWS, input_output_aliases={0: 0})


def two_outputs(x):
    def kernel(x, product, largest):
        dot = getattr(pl, "dot", jnp.dot)  # jax 0.12 has removed `pl.dot`
        product[...] = jax.nn.relu(dot(x[...], x[:4]))
        largest[...] = jnp.argmax(x[...], 1).astype(jnp.int32)

    return pl.pallas_call(kernel, [x, jax.ShapeDtypeStruct((6,), jnp.int32)], interpret=True)(x)


def nested(x):
    return lax.scan(lambda x, _: (jax.jit(squeezed)(x), None), x, length=2)[0]


CASES = [
    *(no_grid, two_axes, vmapped, squeezed, past_the_end, rows_never_written, overlapping_windows, accumulated),
    *(loops, masked, scratch, scoped, prefetched, aliased, two_outputs, nested),
]


@pytest.mark.parametrize("fun", CASES)
def test_the_results_are_those_of_interpret_mode(fun):
    jaxpr, values = opened(fun, X)
    assert not has_kernels(jaxpr)
    assert not any(is_ref(var.aval) for site in all_sites(jaxpr) for var in [*site.eqn.invars, *site.eqn.outvars])
    assert all(site.frames and site.frames[0].file == __file__ for site in all_sites(jaxpr))
    for result, expected in zip(run(jaxpr, values), jax.tree.leaves(jax.jit(fun)(X)), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_each_operation_keeps_its_line():
    def lines(fun, name):
        return {site.frames[0].source.strip() for site in all_sites(opened(fun, X)[0]) if site.name == name}

    assert lines(accumulated, "exp") == {"y[...] += jnp.exp(x[...]).sum(0)"}
    assert "total += x[pl.ds(pl.multiple_of(i, 1), 1), :] * step" in lines(loops, "dynamic_slice")
    sites = list(all_sites(opened(two_axes, X)[0]))
    assert [site.frames[0].function for site in sites if site.name == "sub"] == ["<lambda>"]
    moves = [site for site in sites if site.name in ("dynamic_slice", "dynamic_update_slice")]
    assert len(moves) == 3 and all("pl.pallas_call(" in site.frames[0].source for site in moves)


def test_a_backward_kernel_is_in_the_backward_pass():
    def backward(x, dy, dx):
        dx[...] = dy[...] * jnp.cos(x[...])

    fused = jax.custom_vjp(no_grid)
    fused.defvjp(lambda x: (no_grid(x), x), lambda x, dy: (call(backward, x, dy),))
    sites = all_sites(opened(jax.grad(lambda x: fused(x).sum()), X)[0])
    passes = {site.name: (site.transposed, site.derivative_order) for site in sites}
    assert passes["cos"] == (True, 1) and not passes["sin"][0]


@pytest.mark.parametrize(
    "fun, twin",
    [
        (accumulated, lambda x: np.exp(x).sum(0)),
        (scratch, lambda x: x.reshape(3, 2, 4).cumsum(0).reshape(6, 4)),
        (masked, lambda x: np.concatenate([x[:4] + x[:4].sum(0), x[4:] + x[4:].sum(0)])),
        (two_outputs, lambda x: np.maximum(x @ x[:4], 0)),
    ],
)
def test_an_opened_kernel_runs_in_64_bits(fun, twin):
    jaxpr, values = opened(fun, X)
    with enable_x64(True):
        result = jax.jit(widened(jaxpr))(*values)[0]
    np.testing.assert_allclose(result, twin(X.astype(np.float64)), rtol=1e-12, atol=1e-12)


def dynamic_grid(x):
    return call(sine, x, grid=(jnp.sum(x[:3, 0] < 100),), in_specs=[ROWS], out_specs=ROWS)


def copied_by_dma(x):
    def kernel(x, y, semaphore):
        tpu.async_copy(x, y, semaphore).wait()

    return call(kernel, x, scratch_shapes=[tpu.SemaphoreType.DMA])


def device_random_bits(x):
    def kernel(x, y):
        y[...] = x[...] + tpu.prng_random_bits(x.shape)

    return call(kernel, x)


@pytest.mark.parametrize("fun", [dynamic_grid, copied_by_dma, device_random_bits])
def test_a_kernel_that_cannot_be_opened_stays(fun):
    jaxpr, _ = opened(lambda x: no_grid(fun(x)), X)
    assert [site.name for site in all_sites(jaxpr)].count("pallas_call") == 1
