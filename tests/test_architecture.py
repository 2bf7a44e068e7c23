import ast
import collections
import graphlib
import importlib.machinery
import inspect
import re
import sys
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from public_names import public_objects
from support import ROOT, python

import gradguard as gg
from gradguard._process.import_hook import after_import

# Each imports only from those before it.
LAYERS = """
    _settings _process _report _jax _source _jaxpr _calls _safe _delivery _device _check _float64 _ops _replay _repair
    _verify _diagnose _checked _explain _stabilize _training _watch _compare _audit _sweep extend sinks testing torch
    _cli __init__ __main__
""".split()
SOURCES = sorted(ROOT.glob("gradguard/**/*.py"))


def imported_files(path):
    """Imports inside functions, and those only for type checkers, count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = [(base / alias.name).with_suffix(".py"), base / alias.name / "__init__.py"]
                yield next(filter(Path.exists, [*candidates, base / "__init__.py", base.with_suffix(".py")]))


def layer_of(path):
    return path.relative_to(ROOT / "gradguard").parts[0].removesuffix(".py")


def test_imports_point_one_way():
    upward = [
        f"{path} imports {other}"
        for path in SOURCES
        for other in imported_files(path)
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(path))
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    imports = {path: set(imported_files(path)) for path in SOURCES}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that lists the cycle


def classes_in(annotation):
    if isinstance(annotation, list):  # the parameters of a Callable
        parts = annotation
    elif origin := typing.get_origin(annotation):
        parts = [origin, *typing.get_args(annotation)]
    else:
        return {annotation} if inspect.isclass(annotation) else set()
    return set().union(*map(classes_in, parts))


def test_every_type_in_a_public_annotation_is_exported():
    objects = public_objects()
    exported = {public.value for public in objects.values()}
    # Other libraries' names that are imported only for type checkers. A missing name of ours is a NameError.
    foreign = {"optax": mock.Mock(), "Figure": object}
    hidden = []
    for name, public in objects.items():
        for key, annotation in typing.get_type_hints(public.value, localns=foreign).items():
            ours = {cls for cls in classes_in(annotation) if cls.__module__.startswith("gradguard")}
            if not key.startswith("_"):
                hidden += [f"{name}: {key} has {cls.__module__}.{cls.__name__}" for cls in ours - exported]
    assert hidden == []


def test_types_that_no_annotation_shows_are_exported():
    import optax

    state = gg.monitor(gg.guard(optax.sgd(1.0))).init(1.0)
    assert (type(state), type(state.inner)) == (gg.MonitorState, gg.GuardState)
    assert type(gg.safe_svd(np.eye(2))) is gg.SVDResult


def test_no_decision_is_made_by_how_a_call_is_spelled():
    """`operation` is source text. It may be passed on to be shown, but not searched, split or compared."""
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            inspected = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            inspected += [node.value] if isinstance(node, ast.Attribute | ast.Subscript) else []
            assert not any(ast.unparse(part).endswith("site.operation") for part in inspected), f"{path}:{node.lineno}"


@pytest.mark.slow
def test_a_healthy_step_imports_no_diagnosis():
    code = """
import sys, jax, optax, gradguard as gg
loss = gg.stabilize(lambda x: gg.safe_sqrt(gg.check(x, x > 0, "positive")))
optimizer = gg.monitor(gg.guard(optax.sgd(0.1)), lambda record: None)
step = jax.jit(lambda x: optimizer.update(gg.checked_grad(loss)(x), optimizer.init(x), x)[0])
gg.checked(step)(1.0), gg.wait()
print([name for name in sys.modules if name.startswith("gradguard._diagnose")])
"""
    run = python("-c", code)
    assert run.stdout.splitlines()[-1:] == ["[]"], run.stderr


def test_no_private_jax_import():
    assert [path for path in SOURCES if "jax._src" in path.read_text()] == []


def test_only_one_package_imports_pytorch():
    importing = [path for path in SOURCES if re.search(r"^\s*(import|from) torch\b", path.read_text(), re.MULTILINE)]
    assert {layer_of(path) for path in importing} == {"torch"}


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text()) for path in SOURCES]
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.slow
def test_importing_patches_nothing_and_starts_nothing():
    code = """
import threading, jax
before = dict(vars(jax))
import gradguard as gg
gg.checked
assert all(vars(jax)[name] is value for name, value in before.items()) and threading.active_count() == 1
jax.config.update("jax_num_cpu_devices", 3)  # refused if a backend has started
"""
    run = python("-c", code)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    "imports",
    [
        "import gradguard as gg, jax",
        "import jax, gradguard as gg",
        pytest.param("import gradguard as gg, jax.extend.core", marks=pytest.mark.slow),
        pytest.param(
            "import gradguard as gg, importlib.util; importlib.util.find_spec('jax'); import jax",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_first_use_inside_jit_traces_the_step_once(imports):
    code = f"""
{imports}
step = jax.jit(lambda x: print("traced") or gg.checked_grad(jax.numpy.sqrt)(x))
step(1.0), step(2.0)
"""
    run = python("-c", code)
    assert run.stdout.split() == ["traced"] and run.returncode == 0, run.stderr


@pytest.mark.parametrize("module", ["gradguard", "gradguard._cli.run", "gradguard._cli.pytest_plugin"])
def test_importing_leaves_jax_to_the_user(module):
    run = python("-c", f"import sys, {module}; print('jax' in sys.modules)")
    assert run.stdout.split() == ["False"], run.stderr


def test_the_import_hook_runs_once_and_leaves_no_trace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source, finders, calls = tmp_path / "awaited.py", list(sys.meta_path), []
    source.write_text("raise ImportError")
    after_import("awaited", lambda: calls.append("first"))
    after_import("awaited", lambda: calls.append("second"))
    cancel = after_import("awaited", lambda: calls.append("cancelled"))
    cancel()
    with pytest.raises(ImportError):
        importlib.import_module("awaited")
    assert calls == []

    source.write_text("")
    module = importlib.import_module("awaited")
    del sys.modules["awaited"]
    assert calls == ["first", "second"] and sys.meta_path == finders
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


@pytest.mark.slow
def test_the_audit_loads_only_when_it_is_used():
    code = """
import sys, gradguard as gg
gg.checked, gg.guard, gg.stabilize, gg.Report, gg.sinks
assert "gradguard._audit" not in sys.modules
assert gg.audit and "gradguard._audit" in sys.modules
assert not hasattr(gg, "missing") and {"checked", "sweep", "sinks"} <= set(dir(gg))
assert "checked" in gg.__all__ and "testing" not in gg.__all__
"""
    run = python("-c", code)
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
def test_the_first_name_that_is_used_starts_noting_rounded_constants():
    code = """
import jax, gradguard as gg
gg.configure
tiny = jax.jit(lambda x: x * 1e-50)
one = jax.numpy.float32(1)
tiny(one)
from gradguard._jaxpr.compile.constants import as_written
print(as_written(tiny.trace(one).jaxpr.eqns[-1].invars[1].val))
"""
    run = python("-c", code)
    assert run.stdout.split() == ["1e-50"], run.stderr
