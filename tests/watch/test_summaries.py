import numpy as np

from gradguard._watch.history.summaries import measure


def test_each_leaf_gets_its_own_size_wherever_its_largest_entry_is():
    sizes = [1, 512, 513, 16384, 16411, 3 * 7 * 1009, 32**4]  # 16411 is prime
    for position, value in [(0, -3), (-1, np.inf), (-1, -np.nan)]:
        for chosen in range(len(sizes)):
            leaves = [np.full(size, 0.5, np.float32) for size in sizes]
            leaves[chosen][position] = value
            others = [np.zeros((0, 2), np.float32), np.arange(3), np.array([1 - 2j], np.complex64), np.float16(-4)]
            expected = [*(np.abs(x).max() for x in leaves), 0, 0, 2, 4, 1.5, -1.5]
            np.testing.assert_array_equal(measure([*leaves, *others], [-1.5]), expected)
