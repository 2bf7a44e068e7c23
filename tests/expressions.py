"""Random formulas of one to three variables, which both JAX and mpmath can evaluate.

Half of the inner nodes are plain operations. The others are shapes in which digits get lost, such as a function's
difference between two nearby points. Whether they are lost depends on the point, and points range over 12 decades.
"""

from functools import cached_property

import jax.numpy as jnp
import mpmath
import numpy as np

FUNCTIONS = ["exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "atan", "cosh", "sinh"]
CONSTANTS = ["0.5", "1", "2", "3", "10"]  # float32 holds these exactly, so both sides evaluate the same formula
PLAIN = ["({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} / {b})", "{f}({a})", "{f}({a})", "({a}) ** 2"]
FRAGILE = [
    "({f}({a} + {b}) - {f}({a}))",
    "(({f}({a}) - {f}(0 * {a} + {k})) / {b})",
    "(({f}({a}) - {a}) / {a})",
    "((1 - {f}({a})) / {a})",
    "({f}(1 + {a}) / {b})",
    "(sqrt(({a}) ** 2 + {k}) - {a})",
    "(1 / ({a} + {k}) - 1 / {a})",
    "(({a} + {k}) ** 2 - ({a}) ** 2)",
]
DECADES = 6  # to either side of 1
DIGITS = 120


class Expression:
    def __init__(self, random):
        self.random = random
        self.names = ["x", "y", "z"][: random.choice([1, 1, 2, 2, 3])]
        self.text = self.subtree(random.choice([1, 2, 2, 3]))
        self.names = [name for name in self.names if name in self.text.replace("exp", "")]
        self.arity = len(self.names)

    def subtree(self, depth):
        random = self.random
        if depth == 0:
            return random.choice(self.names)
        parts = {name: self.subtree(random.integers(depth) if name == "b" else depth - 1) for name in "ab"}
        shape = random.choice(PLAIN if random.random() < 0.5 else FRAGILE)
        return shape.format(f=random.choice(FUNCTIONS), k=random.choice(CONSTANTS), **parts)

    def __str__(self):
        return self.text

    def evaluated(self, library, values):
        return eval(self.text, {name: getattr(library, name) for name in FUNCTIONS} | dict(zip(self.names, values)))

    def in_jax(self, *values):
        return self.evaluated(jnp, values)

    def points(self, count):
        sizes = 10 ** self.random.uniform(-DECADES, DECADES, (count, self.arity))
        return map(tuple, np.float32(sizes * self.random.choice([1, 1, 1, -1], sizes.shape)))


def generated(count, seed):
    return (Expression(np.random.default_rng([seed, i])) for i in range(count))


class Oracle:
    """The true gradient of an expression at a point. The figures are those of the worst variable."""

    def __init__(self, expression, point):
        self.expression, self.point = expression, [mpmath.mpf(float(x)) for x in point]

    def value_at(self, point):
        # mpmath would spend minutes on the sine of exp(1e6).
        library = type("Bounded", (), {name: _bounded(getattr(mpmath, name)) for name in FUNCTIONS})
        return self.expression.evaluated(library, point)

    def moved(self, point, i, share):
        return [x * (1 + share) if j == i else x for j, x in enumerate(point)]

    def gradient_at(self, point):
        step = mpmath.mpf(10) ** (-DIGITS // 4)
        sides = [[self.value_at(self.moved(point, i, sign * step)) for sign in (1, -1)] for i in range(len(point))]
        return [(above - below) / (2 * step * x) for (above, below), x in zip(sides, point)]

    @cached_property
    def gradient(self):
        with mpmath.workdps(DIGITS):
            try:
                return self.gradient_at(self.point)
            except (ArithmeticError, ValueError):
                return None

    @property
    def fits_float32(self):
        return self.gradient is not None and all(1e-30 < abs(slope) < 1e30 for slope in self.gradient)

    def error_of(self, gradient):
        return max(float(abs(own / true - 1)) for own, true in zip(gradient, self.gradient))

    @property
    def condition(self):
        with mpmath.workdps(DIGITS):
            step = mpmath.mpf(10) ** -20
            nearby = [self.gradient_at(self.moved(self.point, i, step)) for i in range(len(self.point))]
            return max(sum(abs(new[k] / old - 1) for new in nearby) / step for k, old in enumerate(self.gradient))


def _bounded(function):
    def call(x):
        if abs(x) > 1e38 or isinstance(y := function(x), mpmath.mpc):
            raise ValueError("outside the domain, or the range of float32")
        return y

    return call
