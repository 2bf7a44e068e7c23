"""The public docstrings are complete, and their examples run."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from public_names import public_objects

import gradguard as gg

# Examples that need an extra, with the module that it installs.
NEEDS = {"Sweep.plot": "matplotlib", "sinks.tensorboard": "tensorboard", "sinks.plot_history": "matplotlib"}

OBJECTS = public_objects()


def examples(name):
    return re.findall(r"```python\n(.*?)```", inspect.getdoc(OBJECTS[name].value) or "", re.DOTALL)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_docstring_is_complete(name):
    public = OBJECTS[name]
    text = inspect.getdoc(public.value) or ""
    assert examples(name)
    if inspect.isclass(public.value):
        names = [*inspect.get_annotations(public.value), *getattr(public.value, "__members__", ())]
        assert "\nAttributes:\n" in text or inspect.isabstract(public.value)
    else:
        signature = inspect.signature(public.value)
        names = [parameter for parameter in signature.parameters if parameter not in ("self", "cls")]
        assert "\nArgs:\n" in text or not names
        assert "\nReturns:\n" in text or public.is_property or signature.return_annotation is None
    described = re.findall(r"^    \**(\w+):", text, re.MULTILINE)
    assert [name for name in names if not name.startswith("_") and name not in described] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTS)
def test_the_examples_of_a_docstring_run(name, tmp_path, monkeypatch):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(tmp_path)
    code, file = "\n".join(examples(name)), str(tmp_path / "example.py")
    (tmp_path / "example.py").write_text(code, encoding="utf-8")  # so that a report can quote its lines
    exec(
        compile(code, file, "exec"), {"__name__": "example", "jax": jax, "jnp": jnp, "np": np, "optax": optax, "gg": gg}
    )
