"""Reading and setting JAX's configuration, most of which is separate for each thread."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.experimental

_DEFAULT_CACHE_THRESHOLD = 1.0  # seconds


def enable_x64(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Turn 64-bit types on or off in this thread. Before jax 0.8 this is experimental."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(enabled)


def is_x64() -> bool:
    """Whether 64-bit types are on in this thread."""
    config: Any = jax.config
    return bool(config.jax_enable_x64)


class TracingSettings(NamedTuple):
    """The settings that change what tracing a function gives, to carry them to the thread that traces it again.

    Attributes:
        x64: Whether 64-bit types are on.
        matmul_precision: As `jax.default_matmul_precision` has set it.
        threefry_partitionable: Which of two ways to draw random bits from a key is in use.
    """

    x64: bool
    matmul_precision: str | None
    threefry_partitionable: bool

    @staticmethod
    def current() -> "TracingSettings":
        return TracingSettings(is_x64(), jax.default_matmul_precision.value, jax.threefry_partitionable.value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with (
            enable_x64(self.x64),
            jax.default_matmul_precision(self.matmul_precision),
            jax.threefry_partitionable(self.threefry_partitionable),
        ):
            yield


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """Allow implicit dtype and rank promotion. A user's strict rules aren't meant for gradguard's own arithmetic."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # pyright: ignore[reportAttributeAccessIssue]


def is_debugging() -> bool:
    """Whether one of JAX's own debugging modes is on, in which a jitted function may run op by op."""
    return bool(jax.debug_nans.value or jax.debug_infs.value or is_jit_disabled())


def caches_compilations() -> bool:
    """Whether JAX's persistent compilation cache is on."""
    values = jax.config.values
    return bool(values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"])


def caching_quick_compilations() -> contextlib.AbstractContextManager[Any]:
    """Let this thread store all its programs in the persistent cache, unless the user has set a threshold for that.

    By default JAX stores only those that take a second to compile, and a diagnosis is many quicker ones.
    """
    config: Any = jax.config
    threshold = config._value_holders["jax_persistent_cache_min_compile_time_secs"]
    return threshold(0.0) if threshold.value == _DEFAULT_CACHE_THRESHOLD else contextlib.nullcontext()


@contextlib.contextmanager
def listening(listener: Callable[..., None]) -> Iterator[None]:
    """Call `listener(event, seconds, **details)` for each event that JAX times meanwhile, such as a compilation."""
    if hasattr(jax.monitoring, "unregister_event_duration_listener"):
        add = jax.monitoring.register_event_duration_secs_listener
        remove = jax.monitoring.unregister_event_duration_listener
    else:
        add, remove = _relayed_listeners().append, _relayed_listeners().remove
    add(listener)
    try:
        yield
    finally:
        remove(listener)


@functools.cache
def _relayed_listeners() -> list[Callable[..., None]]:
    """A list of listeners that one permanent listener calls, since older JAX can't remove a listener."""
    listeners: list[Callable[..., None]] = []

    def relay(event: str, duration_secs: float, **details: Any) -> None:
        for listener in tuple(listeners):
            listener(event, duration_secs, **details)

    jax.monitoring.register_event_duration_secs_listener(relay)
    return listeners
