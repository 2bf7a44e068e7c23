"""`gg.watch` and the `WatchedStep` that it returns. The work is done by a `RunWatcher`."""

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex, overload

import jax
import numpy as np

from .._calls import flax_nnx
from .._calls.derivative import check_function
from .._calls.wrapping import is_jitted, with_jit_methods, wraps
from .._delivery import channel
from .._delivery.channel import OnFault
from .._jaxpr.rewrite.side_effects import NotReplayable
from .._settings import settings
from .watcher import RunWatcher, WatchOptions

DEFAULT_TRIES = 10


class WatchedStep:
    """What `watch` returns. Call it as you would the step itself.

    ```python
    step = gg.watch(jax.jit(lambda w, x: (w - 0.1 * x, jnp.sum(w * x))))
    w, loss = step(jnp.ones(3), jnp.ones(3))
    ```

    Attributes:
        __wrapped__: The step itself, whose calls aren't recorded.
    """

    def __init__(self, fun: Callable[..., Any], options: WatchOptions, watcher: RunWatcher | None = None) -> None:
        wraps(fun)(self)
        with_jit_methods(self, fun)
        self._fun, self._options = fun, options
        function, self._module = flax_nnx.unbound(fun)
        self._watcher = watcher or RunWatcher(function, is_jitted(function), options)
        self._of_instances: dict[int, RunWatcher] = {}  # by `id`, since an object needn't be hashable
        if watcher is None:
            weakref.finalize(self, self._watcher.abandon).atexit = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """Bind it as a method. Each object then gets a history of its own.

        The exception is a pytree, such as an Equinox module. Each step returns a new one, so it is just more state.
        """
        if instance is None:
            return self
        method, is_module = types.MethodType(self._fun, instance), isinstance(instance, flax_nnx.object_types())
        if not (is_module or jax.tree_util.all_leaves([instance])) or not type(instance).__weakrefoffset__:
            return types.MethodType(self, instance)
        if (key := id(instance)) not in self._of_instances:
            function = self._fun if is_module else _weakly_bound(method)
            self._of_instances[key] = RunWatcher(function, is_jitted(self._fun), self._options)
            weakref.finalize(instance, _abandon, self._of_instances, key).atexit = False
        return WatchedStep(method, self._options, self._of_instances[key])

    def __copy__(self) -> "WatchedStep":
        """A copy watches the same step with the same options, and starts with no history."""
        return WatchedStep(self._fun, self._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WatchedStep":
        return WatchedStep(*copy.deepcopy((self._fun, self._options), memo))

    def __reduce__(self) -> str | tuple[Any, ...]:
        """If it decorates a module's function, pickle it by that name, as the function would have been."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (WatchedStep, (self._fun, self._options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not settings.enabled:
            return self._fun(*args, **kwargs)
        return self._watcher.step((*self._module, *args), kwargs)

    def settle(self, *state: Any) -> Any:
        """Wait for the steps that haven't been looked at yet, and deal with them. Call it before you save or evaluate.

        ```python
        step = gg.watch(jax.jit(lambda w, x: (w - 0.1 * x, jnp.sum(w * x))), recover=True)
        w, loss = step(jnp.ones(3), jnp.ones(3))
        w = step.settle(w)
        ```

        Args:
            *state: What the step carries, in the order of its arguments: `state`, or `params, opt_state`.

        Returns:
            The same, or else what a recovery has put in its place: one value for one argument, and otherwise a
            tuple. NNX objects are changed in place.

        Raises:
            GradientError: As the step itself would have.
            TypeError: If that is not what the step carries.
        """
        if settings.enabled:
            state = self._watcher.settle((*self._module, *state))[len(self._module) :]
        return state[0] if len(state) == 1 else state


def _weakly_bound(method: types.MethodType) -> Callable[..., Any]:
    """`method`, with a weak reference to its object. The class holds the history, which must not keep that alive."""
    function, reference = method.__func__, weakref.ref(method.__self__)

    def bound(*args: Any, **kwargs: Any) -> Any:
        if (instance := reference()) is None:
            raise NotReplayable("the object whose method it is has gone. Call settle at the end of the run")
        return function(instance, *args, **kwargs)

    bound.__signature__ = inspect.signature(method)  # pyright: ignore[reportFunctionMemberAccess]
    return bound


def _abandon(watchers: dict[int, RunWatcher], key: int) -> None:
    watchers.pop(key).abandon()


@overload
def watch(
    step: Callable[..., Any],
    *,
    on_fault: OnFault = "raise",
    history: int = 256,
    spikes: bool = True,
    recover: bool | int = False,
    loss: Callable[[Any], Any] | None = None,
    first_step: SupportsIndex = 0,
) -> WatchedStep: ...
@overload
def watch(
    *,
    on_fault: OnFault = "raise",
    history: int = 256,
    spikes: bool = True,
    recover: bool | int = False,
    loss: Callable[[Any], Any] | None = None,
    first_step: SupportsIndex = 0,
) -> Callable[[Callable[..., Any]], WatchedStep]: ...
def watch(
    step: Any = None,
    *,
    on_fault: OnFault = "raise",
    history: int = 256,
    spikes: bool = True,
    recover: bool | int = False,
    loss: Callable[[Any], Any] | None = None,
    first_step: SupportsIndex = 0,
) -> Any:
    """Record a run, so that a NaN or a lasting rise of the loss is traced to the batch, leaf or step size behind it.

    The step runs as it is, and a fault is noticed up to 8 steps later. Past steps are then replayed, without running
    the Python code of a step that isn't jitted.

    ```python
    def loss(w, x):
        return jnp.mean((x @ w - 1) ** 2)

    @jax.jit
    def train_step(w, x):
        value, grad = jax.value_and_grad(loss)(w, x)
        return w - 0.1 * grad, value

    step, w = gg.watch(train_step, recover=True, on_fault=print), jnp.zeros(2)
    for index in range(20):
        x = np.random.default_rng(index).random((4, 2), np.float32)
        x[2, 0] = np.nan if index == 5 else x[2, 0]
        w, value = step(w, x)
    assert jnp.isfinite(step.settle(w)).all()
    ```

    Args:
        step: A train step, best a jitted one. Its state is each argument that it returns anew, and each NNX object.
            All of that is checked, and so is the loss.
        on_fault: `"raise"`, `"warn"`, or a function that takes the `Report`. A spike, a slow divergence, replicas
            that differ, and a fault that the run has recovered from are never raised.
        history: How many steps back an origin can be found. `gg.configure(max_history_bytes=)` bounds the memory.
        spikes: Whether to look into a loss that jumps and stays high, or that rises slowly and for good.
        recover: Rewind to before a guilty batch, leave it out, and go on. A number is the most times that this is
            done within `history` steps, and True is 10. A NaN that isn't cured so is raised, whatever `on_fault` is.
        loss: Picks the loss from the step's result, as `lambda result: result[1]["mse"]` does. It is traced and
            replayed with the step. By default the loss is found by its name, or as the only scalar.
        first_step: The number that reports give to the first call. For a resumed run, pass the checkpoint's step.

    Returns:
        A `WatchedStep`, with the arguments and the result of `step`. Without `step`, a decorator that has these
        options.
    """
    if on_fault == "status":
        raise ValueError(
            "on_fault must be 'raise', 'warn' or a function: a watched step learns of a fault too late for 'status'."
        )
    channel.check_policy(on_fault)
    if isinstance(history, bool) or not isinstance(history, int) or history < 1:
        raise ValueError(f"history must be a whole number of steps, at least 1, but got {history!r}.")
    if not isinstance(spikes, bool):
        raise TypeError(f"spikes must be True or False, but got {spikes!r}.")
    if not isinstance(recover, int) or recover < 0:
        raise ValueError(f"recover must be True, False or a number of tries, but got {recover!r}.")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function that picks it from the step's result, but got {loss!r}.")
    tries = DEFAULT_TRIES if recover is True else int(recover)
    options = WatchOptions(on_fault, history, spikes, tries, loss, _step_number(first_step))
    if step is None:
        return functools.partial(
            watch,
            on_fault=on_fault,
            history=history,
            spikes=spikes,
            recover=recover,
            loss=loss,
            first_step=options.first_step,
        )
    check_function(step)
    return WatchedStep(step, options)


def _step_number(value: Any) -> int:
    """`first_step` as an `int`. It may be an array, as the counter in a restored state is."""
    if np.shape(value) or not np.issubdtype(np.asarray(value).dtype, np.integer) or value < 0:
        raise ValueError(f"first_step must be a whole number, at least 0, but got {value!r}.")
    return int(value)
