"""A pattern is found through a variable only if nothing can have changed that, or what it was made from."""

import ast

import pytest

from gradguard._diagnose.fixes.source.file import SourceFiles
from gradguard._diagnose.fixes.source.patterns import PatternMatcher

# What stands between `e = jnp.exp(x)` and its use, and whether it can be looked through.
BETWEEN = {
    "y = x + e": True,
    "jax.debug.print('{}', e)": True,
    "x = x + 1": False,
    "x += 1": False,
    "x[0] = 1": False,
    "x.scale = 2": False,
    "x.fill(0)": False,
    "shuffle(x)": False,
    "for x in y: pass": False,
    "with y as e: pass": False,
    "if y: e = 1": False,
    "y = (x := 1)": False,
    "try: pass\n    except Exception as e: pass": False,
    "match y:\n        case [x]: pass": False,
}
USES = {
    "return jnp.log(1 + e)": True,
    "return [jnp.log(1 + e) for _ in y]": True,
    "return (jnp.log(1 + e) for _ in y)": False,
    "return lambda: jnp.log(1 + e)": False,
    "return (x := 1) + jnp.log(1 + e)": False,
    "while jnp.log(1 + e) < 9: x = x + 1": False,
    "for _ in y:\n        z = jnp.log(1 + e)\n        e = z": False,
}
BODIES = {f"e = jnp.exp(x)\n    {between}\n    return jnp.log(1 + e)": fits for between, fits in BETWEEN.items()}
BODIES |= {f"e = jnp.exp(x)\n    {use}": fits for use, fits in USES.items()}
BODIES[
    "def bump():\n        nonlocal x\n        x += 1\n    e = jnp.exp(x)\n    y = bump()\n    return jnp.log(1 + e)"
] = False
BODIES["e = jnp.exp(x)\n    total = 1 + e\n    y = x / 2\n    return jnp.log(total)"] = True
BODIES["e = jnp.exp(x)\n    total = 1 + e\n    x = x / 2\n    return jnp.log(total)"] = False


def fits(program, bodies, pattern):
    """For each body of a function, whether the pattern is anywhere in it."""
    user = program("".join(f"def f{i}(x, y):\n    {body}\n" for i, body in enumerate(bodies)))
    file = SourceFiles().file(str(user.path))
    functions = [node for node in file.tree.body if isinstance(node, ast.FunctionDef)]
    found = [any(PatternMatcher(file, node).fit(pattern) for node in ast.walk(f)) for f in functions]
    return dict(zip(bodies, found, strict=True))


def test_a_variable_is_looked_through_only_if_it_cannot_have_changed(program):
    assert fits(program, BODIES, "log(1 + exp(x))") == BODIES


@pytest.mark.parametrize(
    ("pattern", "bodies"),
    [
        (
            "sin(x) / x",
            {
                "return jnp.sin(jnp.abs(x)) / jnp.abs(x)": True,
                "u = y(x)\n    return jnp.sin(u) / u": True,
                "return jnp.sin(y(x)) / y(x)": False,
                "u = y(x)\n    return jnp.sin(u) / y(x)": False,
                "u = jnp.abs(x)\n    s = jnp.sin(u)\n    x = y\n    return s / jnp.abs(x)": False,
            },
        ),
        (
            "square(norm(x, *options))",
            {"return jnp.linalg.norm(x, axis=1) ** 2": True, "return jnp.linalg.norm(x, 1) ** 2": False},
        ),
    ],
)
def test_what_only_looks_like_a_pattern_is_not_one(program, pattern, bodies):
    assert fits(program, bodies, pattern) == bodies
