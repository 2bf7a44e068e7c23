"""Reaches into JAX's private workings stay in `gradguard/_jax/`, where each has its reason and its canary.

This looks for the forms that can be told from the syntax alone, so it can't find every reach.
"""

import ast
import re

import pytest
from support import ROOT

PACKAGE = ROOT / "gradguard"
# This one lies below `_jax` in the layers, since reports are read without JAX. It asks if a folder is a copy of JAX.
EXCEPTION = PACKAGE / "_report" / "installed.py"
LIBRARIES = {"jax", "jaxlib", "flax", "equinox"}
# Attributes of JAX's objects that look public, and aren't documented.
UNDOCUMENTED = {"debug_info", "func_filename", "module_context", "name_stack", "requires_low", "__version_info__"}
PRIVATE_ATTRIBUTES = {"_trace", "_weakref", "_impl", "_lowerings"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def library_names(tree):
    """The names that a module imports from the libraries."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [(alias.name.partition(".")[0], alias.asname) for alias in node.names]
            yield from (asname or package for package, asname in names if package in LIBRARIES)
        elif isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] in LIBRARIES:
            yield from (alias.asname or alias.name for alias in node.names)


def is_reach(node, imported):
    match node:
        case ast.ImportFrom(module=module, names=names, level=0) if module.partition(".")[0] in LIBRARIES:
            return any(map(is_private, [*module.split("."), *(alias.name for alias in names)]))
        case ast.Attribute(value=ast.Attribute(attr="ctx"), attr="manager"):
            return True
        case ast.Attribute(value=owner, attr=name):
            root = ast.unparse(owner).partition(".")[0]
            is_of_library = is_private(name) and root in imported or name in PRIVATE_ATTRIBUTES and root != "self"
            return is_of_library or name in UNDOCUMENTED
        case ast.Compare(left=ast.Attribute(value=ast.Call(func=ast.Name(id="type")), attr="__name__")):
            return True  # a class that is matched by its name is one that can't be imported
        case ast.Constant(value=str(text)):
            return bool(re.fullmatch(r"(\S*[./])?(_src|_prim)([./]\S*)?", text))
    return False


def reaches(text):
    tree = ast.parse(text)
    imported = set(library_names(tree))
    return [node for node in ast.walk(tree) if is_reach(node, imported)]


def test_no_other_package_reaches_into_jax():
    paths = [path for path in sorted(PACKAGE.rglob("*.py")) if PACKAGE / "_jax" not in path.parents]
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}"
        for path in paths
        for node in reaches(path.read_text())
        if path != EXCEPTION
    ]
    assert not found, "Move these into gradguard/_jax/, with a reason and a canary:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "text",
    [
        "from jax._src import core",
        "from jax.interpreters import mlir; mlir._registry",
        "import jax.numpy as jnp; jnp.linalg._norm",
        "tracer._trace",
        "jaxpr.debug_info",
        "eqn.ctx.manager",
        "type(x).__name__ == 'Zero'",
        "file.endswith('jax/_src/api.py')",
    ],
)
def test_each_form_of_reach_is_found(text):
    assert reaches(text)
