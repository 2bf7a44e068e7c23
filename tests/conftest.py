import contextlib
import gc
import os

# Two thirds of the tests' time is XLA's, and these flags save a third of that. It still rewrites and fuses, but the
# last bits may differ. No test may depend on them: with XLA_FLAGS set, even to "", the tests get the users' compiler.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter",
)

import jax
import pytest

import gradguard as gg

pytest_plugins = ["pytester"]

# A third of the programs that the tests compile have been compiled before, by another test or worker.
if folder := os.environ.get("TESTS_COMPILATION_CACHE"):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# For a user, a stage of a diagnosis that fails becomes a warning. Here it raises, in subprocesses too.
os.environ["_GRADGUARD_RAISE_FAILURES"] = "1"

# JAX lives to the end, and tracing makes many short-lived objects: don't search either often. This must come before any
# of the tests' own modules is imported, since gradguard can't find a frozen function to patch it.
gc.freeze()
gc.set_threshold(10_000)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("matrix"):
            item.add_marker("slow")


def pytest_collection_finish():
    # .ci/run gives the workers a faster allocator and a cache. The scripts that tests start get neither, as a user's.
    os.environ.pop("TESTS_COMPILATION_CACHE", None)
    if "tcmalloc" in os.environ.get("LD_PRELOAD", ""):
        del os.environ["LD_PRELOAD"]


@pytest.fixture(autouse=True)
def nothing_left_over():
    """A fault that a test leaves pending fails that test, not a later one."""
    yield
    gg.wait()


@pytest.fixture(autouse=True)
def proofs_where_marked(request, monkeypatch):
    """Proving a fix takes longer than the rest of a diagnosis, so only the tests that are marked `proofs` do it."""
    if not request.node.get_closest_marker("proofs"):
        monkeypatch.setattr("gradguard._diagnose.pipeline.prove", lambda *args: None)
        monkeypatch.setattr("gradguard._diagnose.pipeline.prove_slopes", lambda *args: [])


@pytest.fixture
def as_for_users(monkeypatch):
    """gradguard's own failures are reported, and not raised."""
    monkeypatch.delenv("_GRADGUARD_RAISE_FAILURES")


@pytest.fixture
def settings():
    with contextlib.ExitStack() as stack:
        yield lambda **changes: stack.callback(gg.configure, **gg.configure(**changes))


@pytest.fixture
def on_cpu():
    """For a test of what only a CPU does, such as rounding subnormal numbers to 0."""
    with jax.default_device("cpu"):
        yield


@pytest.fixture
def as_accelerator(monkeypatch):
    """A CPU's programs are compiled and stopped as a GPU's are."""
    monkeypatch.setenv("_GRADGUARD_AS_ACCELERATOR", "1")
    jax.clear_caches()
    yield
    gg.wait()
    jax.clear_caches()
