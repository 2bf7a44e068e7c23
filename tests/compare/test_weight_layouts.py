"""Finding a weight's entries in other arrays. This needs no PyTorch."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from support import python

from gradguard._compare.weights.layouts import find_stretches


def found_positions(leaf, sources):
    """For each entry of the leaf, its position in the sources' concatenation, or -1."""
    starts, positions = np.cumsum([0, *(source.size for source in sources)]), np.full(leaf.size, -1)
    for at, source, index in find_stretches(leaf, [each.ravel() for each in sources], range(len(sources))):
        positions[at] = starts[source] + index
    return positions.reshape(leaf.shape)


def weights(shapes, dtype, seed=0):
    """Random arrays, and the position of each entry among all."""
    random, starts = np.random.default_rng(seed), np.cumsum([0, *map(np.prod, shapes)])
    arrays = [random.normal(size=shape).astype(dtype).astype(np.float32) for shape in shapes]
    return arrays, [start + np.arange(np.prod(shape)).reshape(shape) for start, shape in zip(starts, shapes)]


def check(arrays, positions):
    leaf = np.concatenate([array.ravel() for array in arrays])[positions]
    np.testing.assert_array_equal(found_positions(leaf, arrays), positions)


LAYOUTS = {
    "transposed": lambda a, b: a.T,
    "a third": lambda a, b: a[32:64].T.reshape(64, 4, 8),
    "fused": lambda a, b: np.concatenate([a, b], 1).T,
    "stacked": lambda a, b: np.stack([b.T, a.T]),
    "other gates": lambda a, b: a.reshape(4, 24, 64)[[0, 2, 1, 3]].reshape(96, 64).T,
    "interleaved": lambda a, b: a.reshape(6, 2, 8, 64).swapaxes(1, 2).reshape(96, 64).T,
    "channels last": lambda a, b: a.reshape(96, 4, 4, 4).transpose(2, 3, 1, 0).reshape(64, 96),
    "mirrored kernel": lambda a, b: a.reshape(24, 16, 4, 4)[..., ::-1, ::-1].transpose(2, 3, 1, 0),
    "a row": lambda a, b: b[5],
}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_found(layout, dtype):
    arrays, positions = weights([(96, 64), (96, 64)], dtype)
    check(arrays, LAYOUTS[layout](*positions))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.lists(st.integers(2, 7), min_size=2, max_size=4), st.integers(0, 100))
def test_any_transposition_of_a_fusion_is_found(data, shape, seed):
    shape = [6 * shape[0], *shape[1:]]
    arrays, positions = weights([shape, shape], np.float32, seed)
    fused = np.concatenate(positions, data.draw(st.integers(0, len(shape) - 1)))
    moved = np.flip(fused, data.draw(st.integers(0, len(shape) - 1))).transpose(
        data.draw(st.permutations(range(len(shape))))
    )
    check(arrays, moved.reshape(-1, moved.shape[-1]))


def test_a_shuffle_is_found():
    arrays, (positions,) = weights([(30, 20)], np.float32)
    check(arrays, np.random.default_rng(0).permutation(positions.ravel()).reshape(20, 30))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_other_numbers_are_not_found(dtype):
    arrays, _ = weights([(300, 200), (64, 64), (200,), (64, 64), (40,)], dtype)
    for leaf in arrays[3:]:
        assert (found_positions(leaf, arrays[:3]) == -1).all()


def test_without_pytorch_the_import_says_what_to_install():
    run = python("-c", "import sys; sys.modules['torch'] = None; import gradguard.torch")
    assert "gradguard.torch needs PyTorch" in run.stderr
