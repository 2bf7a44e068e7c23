"""Everything that differs between JAX versions or leans on a detail of JAX's tracing."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from traceback import walk_stack
from typing import Any

import jax
import jax.api_util
import jax.core
import jax.experimental
import numpy as np
from jax.extend import core, linear_util, source_info_util
from jax.interpreters import partial_eval, xla

from . import compat_hijax as hijax
from . import compat_pmap
from .compat_versions import release, warn_if_untested

# Here, so that it comes once, at gradguard's first use, and before anything below can fail.
warn_if_untested(jax.__version__)

# On older versions a maximum that is fused into a sum on a CPU turns NaN into its other operand.
MAX_KEEPS_NAN = jax.__version_info__ >= (0, 12, 1)
# On older versions the CPU compiler takes barriers out before it fuses operations and places copies.
KEEPS_BARRIERS = jax.__version_info__ >= (0, 11, 2)
_JAX = os.path.dirname(jax.__file__) + os.sep
# Older JAX passes the functions of a custom call as its first operands, and not as the parameter `subfuns`.
_FUNCTIONS_ARE_OPERANDS = isinstance(core.Primitive("probe").get_bind_params({}), tuple)
_WRAPS_KEYS_BY_DTYPE = "dtype" in inspect.signature(jax.random.wrap_key_data).parameters


def _from_core(name: str) -> Any:
    """A name of `jax.extend.core`, which older JAX has in `jax.core`."""
    return getattr(core if hasattr(core, name) else jax.core, name)


new_jaxpr_eqn = _from_core("new_jaxpr_eqn")
set_current_trace = _from_core("set_current_trace")
take_current_trace = _from_core("take_current_trace")
trace_state = _from_core("get_opaque_trace_state")
unmapped_aval = _from_core("unmapped_aval")
_find_top_trace = _from_core("find_top_trace")
_is_under_jit = _from_core("unsafe_am_i_under_a_jit_DO_NOT_USE")


def enable_x64(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Turn 64-bit types on or off in this thread. Before jax 0.8 this is experimental."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(enabled)


def is_x64() -> bool:
    """Whether 64-bit types are on in this thread."""
    config: Any = jax.config
    return bool(config.jax_enable_x64)


def current_mesh() -> jax.sharding.Mesh:
    """The mesh that `jax.set_mesh` has set, or an empty one. It can't be asked for under a transformation."""
    if hasattr(jax.sharding, "get_mesh"):
        return jax.sharding.get_mesh()
    # Older JAX tells it only to whoever replaces it.
    empty = jax.sharding.Mesh(np.empty((), object), ())
    replacement: Any = jax.set_mesh(empty)
    with replacement:
        return replacement.prev_mesh if isinstance(replacement.prev_mesh, jax.sharding.Mesh) else empty


def wrap_key_data(bits: Any, dtype: Any) -> jax.Array:
    """Random keys of a dtype, from their bits. Older JAX asks for the generator, and not for the dtype."""
    if _WRAPS_KEYS_BY_DTYPE:
        return jax.random.wrap_key_data(bits, dtype=dtype)
    return jax.random.wrap_key_data(bits, impl=dtype._impl)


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
    """Older JAX can't remove a listener. So it is given just one, which calls those in this list."""
    listeners: list[Callable[..., None]] = []

    def relay(event: str, duration_secs: float, **details: Any) -> None:
        for listener in tuple(listeners):
            listener(event, duration_secs, **details)

    jax.monitoring.register_event_duration_secs_listener(relay)
    return listeners


def opened(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and the values of its constants. Newer JAX has one class for open and closed jaxprs."""
    return getattr(closed, "jaxpr", closed), list(map(_unwrapped, getattr(closed, "consts", ())))


def _is_wrapped_array(value: Any) -> bool:
    """Before jax 0.9, a NumPy array in a jaxpr is inside an object that is no array, and has few of their methods."""
    return type(value).__name__ in ("LiteralArray", "TypedNdArray") and not isinstance(value, np.ndarray)


def inner_array(value: Any) -> Any:
    """The NumPy array inside such an object, and any other value as it is."""
    return value.val if _is_wrapped_array(value) else value


def _unwrapped(value: Any) -> Any:
    """The same, unless JAX would give that array another type."""
    if _is_wrapped_array(value) and not value.weak_type and value.dtype == jax.dtypes.canonicalize_dtype(value.dtype):
        return value.val
    return value


def as_result(value: Any) -> Any:
    """An output of a jaxpr, which may be one of its constants, in a form that a user's code can work with."""
    return jax.numpy.asarray(value) if _is_wrapped_array(value) else value


def literal_value(literal: core.Literal) -> Any:
    """The value of a literal, in a form that keeps its dtype when 64-bit types are turned on or off.

    jax 0.7.2 gives its scalar literals the default dtype whenever they are used again, but not its arrays.
    """
    value = literal.val
    if type(value).__name__ not in ("LiteralInt", "LiteralFloat", "LiteralComplex"):
        return _unwrapped(value)
    return _typed_array_class()(np.asarray(value, value.dtype), weak_type=True)


@functools.cache
def _typed_array_class() -> type:
    """What JAX wraps a NumPy array in while it traces. It doesn't export the class."""
    (literal,) = opened(jax.make_jaxpr(lambda: np.float32(0))())[0].outvars
    return type(literal.val)


def observe_rounded_scalars(observer: Callable[[Any, Any], None]) -> None:
    """From now on, call `observer(given, rounded)` whenever JAX rounds a scalar constant.

    JAX has no hook for this. So two of its rules are wrapped, whose results stay as they are: the one that folds the
    cast of a constant, and the one that gives a NumPy scalar JAX's own dtype.
    """

    def observe_numpy(scalar_type: type) -> None:
        convert = xla.canonicalize_dtype_handlers[scalar_type]

        def converted(scalar: Any) -> Any:
            rounded = convert(scalar)
            observer(scalar, rounded)
            return rounded

        xla.canonicalize_dtype_handlers[scalar_type] = converted

    observe_numpy(np.float64)
    observe_numpy(np.complex128)

    rules = inspect.unwrap(partial_eval.dce_jaxpr).__globals__.get("const_fold_rules", {})
    if (fold := rules.get(jax.lax.convert_element_type_p)) is None:
        return

    def observed(constants: Sequence[Any], *args: Any) -> Any:
        folded = fold(constants, *args)
        if folded:
            observer(constants[0], folded[0])
        return folded

    rules[jax.lax.convert_element_type_p] = observed


def is_ref(value: Any) -> bool:
    """Whether a value is a mutable array. Its own class has had several names."""
    return type(getattr(value, "aval", None)).__name__ == "AbstractRef"


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr) or is_closed(value)


def is_closed(value: Any) -> bool:
    return isinstance(value, core.ClosedJaxpr)  # pyright: ignore[reportPrivateImportUsage]


def primitive_name(eqn: core.JaxprEqn) -> str:
    """The name of an equation's primitive. A custom call or a checkpoint has its classic one in either form."""
    op = hijax.operation(eqn)
    return eqn.primitive.name if op is None else hijax.classic_name(op)


def called_jaxpr(eqn: core.JaxprEqn) -> tuple[Any, Sequence[int]]:
    """The jaxpr of a call or a `scan`, and which operands are its inputs."""
    if (op := hijax.operation(eqn)) is not None:
        return hijax.body(op)
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], range(len(eqn.invars))


def is_hijax_checkpoint(eqn: core.JaxprEqn) -> bool:
    op = hijax.operation(eqn)
    return op is not None and hijax.is_checkpoint(hijax.unbatched(op))


def checkpoint_options(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The keywords for `jax.checkpoint` that make another checkpoint like this one."""
    op = hijax.operation(eqn)
    params = eqn.params if op is None else hijax.unbatched(op).params
    return {"policy": params["policy"], "prevent_cse": bool(params.get("prevent_cse", True))}


def shard_map_axes(eqn: core.JaxprEqn) -> tuple[Any, ...]:
    """The mesh axes that a `shard_map` makes manual, in the mesh's order."""
    manual = eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]
    return tuple(axis for axis in eqn.params["mesh"].axis_names if axis in manual)


def remaining_axes(mesh: Any) -> set[Any]:
    """The `axis_names` of a `shard_map` that makes all of a mesh manual, though it may be inside another.

    Older JAX forgets the outer one's axes while it lowers the inner one, unless they are named again.
    """
    if jax.__version_info__ < (0, 10, 2):
        return set(mesh.axis_names)
    return set(mesh.axis_names).difference(mesh.manual_axes)


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries of a scan."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def lowered_jaxpr(fun: Callable[..., Any], args: Sequence[Any], prepare: Callable[[Any], Any] | None = None) -> Any:
    """`fun` traced, with high-level primitives (`custom_root` on newer JAX) replaced by what they stand for.

    If there are any, `prepare` may first change the closed jaxpr.
    """
    traced = jax.jit(fun).trace(*args)
    if prepare and is_high(traced.jaxpr) and (prepared := prepare(traced.jaxpr)) is not traced.jaxpr:
        traced = jax.jit(core.jaxpr_as_fun(prepared)).trace(*jax.tree.leaves(args))
    return traced.lojax.jaxpr if hasattr(type(traced), "lojax") else traced.jaxpr


def is_high(closed: Any) -> bool:
    return getattr(opened(closed)[0], "is_high", False)


def as_call_of(eqn: core.JaxprEqn, fun: Callable[..., Any]) -> core.JaxprEqn:
    """An equation with the same operands, results and line, which does what `fun` does with one primitive."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    x64 = is_x64() or any(aval.dtype in (np.float64, np.complex128, np.int64) for aval in avals)
    with enable_x64(x64), eqn.ctx.manager, jax.disable_jit(False):
        eqns = opened(jax.make_jaxpr(fun)(*avals))[0].eqns
    return eqn.replace(primitive=eqns[0].primitive, params=eqns[0].params)


def bind(eqn: core.JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation's primitive to `args`, with some of its parameters changed."""
    params: Any = eqn.primitive.get_bind_params({**eqn.params, **changes})
    if _FUNCTIONS_ARE_OPERANDS:
        functions, params = params
        args = [*functions, *args]
    result = eqn.primitive.bind(*args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def current_trace() -> Any:
    return _find_top_trace(())


def without_lines(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr whose own equations are credited to whoever evaluates it."""
    return jaxpr.replace(eqns=[eqn.replace(source_info=source_info_util.new_source_info()) for eqn in jaxpr.eqns])


def is_probing_a_cast() -> bool:
    """Whether JAX asks for a tracer's value only to see if it can skip a cast, as it does at nearly every one."""
    return any(code.co_name == "_convert_element_type" for code in itertools.islice(_running_code(), 7))


class Tracer(jax.core.Tracer):
    """A base for gradguard's own tracers. Newer JAX is given a tracer's type, and older JAX asks for it."""

    if "aval" in inspect.signature(jax.core.Tracer.__init__).parameters:
        __slots__ = ()
    else:
        __slots__ = ("aval",)

        def __init__(self, trace: Any, aval: Any) -> None:
            self._trace, self.aval = trace, aval


def register_dce_rule(primitive: core.Primitive, rule: Callable[[Sequence[bool], core.JaxprEqn], Any]) -> None:
    """`rule` gets which results are used, and the equation. Newer JAX passes a further argument between the two."""
    rules: Any = partial_eval.dce_rules
    rules[primitive] = lambda used, *others: rule(used, others[-1])


@contextlib.contextmanager
def provenance(eqn: core.JaxprEqn, traceback: Any) -> Iterator[None]:
    """Credit whatever is traced inside to the scopes of `eqn` and to `traceback`. None keeps the current line."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(traceback, name_stack=names):
        yield


class _NoTraceback:
    """`user_context` ignores None, but JAX takes a fresh traceback whenever the current one is false."""

    def __bool__(self) -> bool:
        return False

    def as_python_traceback(self) -> None:
        return None


def boundary(fun: Callable[..., Any], *args: Any) -> Any:
    """Call `fun` so that what it traces is credited to its own lines. Tracebacks are read up to this frame."""
    cleared: Any = _NoTraceback()
    with source_info_util.user_context(cleared):
        return fun(*args)


def rules_with_own_lines(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The rules of a custom call, changed so that their equations point at their own lines, not at the call."""
    if (op := hijax.operation(eqn)) is not None:
        return {"_prim": hijax.with_rules_through(op, boundary)}

    def located(rule: Any) -> Any:
        return linear_util.wrap_init(lambda *args: boundary(rule.call_wrapped, *args), debug_info=rule.debug_info)

    return {name: located(eqn.params[name]) for name in _RULES if name in eqn.params}


_RULES = ("bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun")


def with_params(
    closed: Any,
    changes: Callable[[core.JaxprEqn], dict[str, Any]],
    replace: Callable[[core.JaxprEqn], core.JaxprEqn | None] = lambda eqn: None,
) -> Any:
    """A jaxpr with parameters of its equations changed, at any depth. What doesn't change stays the same object.

    Where `replace` gives an equation, that takes the other's place, and nothing inside it is changed.
    The body of a hijax custom call is left as it is. It is never differentiated, and `lowered_jaxpr` opens it.
    """

    def param(value: Any) -> Any:
        if hijax.is_checkpoint(value):
            body = with_params(value.jaxpr, changes, replace)
            return value if body is value.jaxpr else hijax.replaced(value, jaxpr=body)
        if type(value) is tuple and value and is_jaxpr(value[0]):
            new = tuple(map(param, value))
            return value if all(a is b for a, b in zip(new, value)) else new
        return with_params(value, changes, replace) if is_jaxpr(value) else value

    def equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        inner = {name: new for name, value in eqn.params.items() if (new := param(value)) is not value}
        return eqn.replace(params={**eqn.params, **changed}) if (changed := inner | changes(eqn)) else eqn

    jaxpr, _ = opened(closed)
    eqns = [replace(eqn) or equation(eqn) for eqn in jaxpr.eqns]
    if all(new is old for new, old in zip(eqns, jaxpr.eqns)):
        return closed
    return (
        closed.replace(eqns=eqns) if isinstance(closed, core.Jaxpr) else closed.replace(jaxpr=jaxpr.replace(eqns=eqns))
    )


def _function_info(eqn: core.JaxprEqn) -> Any:
    op = hijax.operation(eqn)
    return opened(eqn.params["call_jaxpr"])[0].debug_info if op is None else hijax.function_info(op)


def custom_name(eqn: core.JaxprEqn) -> str:
    """The name of the function behind a custom call."""
    return _function_info(eqn).func_name


def is_implicit_solve(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `custom_linear_solve` or a `custom_root`, which older JAX makes a custom call."""
    if primitive_name(eqn) == "custom_jvp_call":
        return custom_name(eqn) == "_custom_root"
    return eqn.primitive.name == "custom_linear_solve" or type(eqn.params.get("_prim")).__name__ == "CustomRoot"


def rule_definition(eqn: core.JaxprEqn) -> tuple[str, int, str]:
    """The file, line and name of a custom call's derivative rule."""
    if (op := hijax.operation(eqn)) is not None:
        info = jax.api_util.debug_info("a derivative rule", hijax.users_rule(op), (), {})
    else:
        info = (eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]).debug_info
    return info.func_filename or "", info.func_lineno or 0, info.func_name


def rules_of(fun: Any) -> list[Callable[..., Any]]:
    """The functions that were given to a custom function's `defjvp`, `defjvps` or `defvjp`."""
    rules = [getattr(fun, name, None) for name in ("jvp", "fwd", "bwd")]
    if inspect.isfunction(jvp := rules[0]) and jvp.__code__.co_filename.startswith(_JAX):  # `defjvps` makes this one
        rules += inspect.getclosurevars(jvp).nonlocals.get("jvps", ())
    return [rule for rule in rules if callable(rule)]


def raw_frames(traceback: Any) -> Iterator[tuple[Any, int]]:
    """The code object and instruction of each frame of a JAX traceback, innermost first.

    They end where the tracing of the equation's jaxpr began. Older JAX goes on to whoever traced it first, which may
    have been another program, since jaxprs are cached.
    """
    frames = zip(*traceback.raw_frames()) if traceback else ()
    return itertools.takewhile(lambda frame: not _begins_jaxpr(frame[0]), frames)


def _begins_jaxpr(code: types.CodeType) -> bool:
    return code.co_name in ("trace_to_jaxpr", "trace_to_jaxpr_dynamic") and code.co_filename.startswith(_JAX)


def is_custom_call(traceback: Any) -> bool:
    """Whether a traceback ends in the call of a `custom_jvp` or `custom_vjp` function."""
    codes = (code for code, _ in raw_frames(traceback))
    inside_jax = itertools.takewhile(lambda code: code.co_filename.startswith(_JAX), codes)
    return any(
        os.path.basename(code.co_filename) == "custom_derivatives.py" or code.co_qualname in hijax.CUSTOM_CALLS
        for code in inside_jax
    )


def is_recomputation(jaxpr: core.Jaxpr) -> bool:
    """Whether this is what a hijax checkpoint computes again in the backward pass. Its lines are copied, not traced."""
    info: Any = jaxpr.debug_info
    return info.traced_for == "jit" and info.func_filename == os.path.join(_JAX, "_src", "ad_checkpoint.py")


def is_hijax_custom_call(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is one, or what `lowered_jaxpr` leaves of one: a plain call of its body, with no rule.

    JAX traces such a body with `jit`, and so caches it with its lines.
    """
    if eqn.primitive.name != "eval_jaxpr":
        return hijax.operation(eqn) is not None and primitive_name(eqn) in ("custom_jvp_call", "custom_vjp_call")
    jaxpr, _ = opened(eqn.params["call_jaxpr"])
    return jaxpr.debug_info.traced_for == "jit" and not is_recomputation(jaxpr)


def frame_position(traceback: Any, code: Any, instruction: int) -> tuple[int, int, int, int]:
    """The first line, first byte, last line and last byte of an instruction's expression."""
    return type(traceback).code_addr2location(code, instruction)


def transforms(eqn: core.JaxprEqn) -> list[str]:
    """An equation's name stack, outermost first. Transforms end in `(`; the rest are named scopes."""
    return [item.name + "(" * (type(item).__name__ == "Transform") for item in eqn.source_info.name_stack.stack]


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """For gradguard's own arithmetic, which a user's strict promotion rules aren't meant for."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def is_staging() -> bool:
    """Whether operations are being recorded into a jaxpr, so that even constants give tracers."""
    return _is_under_jit()


def manual_axes() -> dict[Any, int]:
    """The mesh axes of the enclosing `shard_map` or `pmap`, with their sizes."""
    mesh = jax.sharding.get_abstract_mesh()
    return dict(compat_pmap.traced_axes()) | {name: mesh.shape[name] for name in mesh.manual_axes}


def varying_axes(value: Any) -> frozenset[Any]:
    """The manual mesh axes along which a value's type says that it differs."""
    return varying_axes_of_type(jax.typeof(value))


def varying_axes_of_type(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma)


def as_varying(value: Any, axes: tuple[Any, ...]) -> Any:
    """The same value, with a type which says that it differs along some manual mesh axes."""
    lax: Any = jax.lax
    return lax.pcast(value, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(value, axes)


def _manual_type(aval: Any) -> Hashable:
    """All that a type says about the manual mesh axes. Older JAX keeps a part of it in the sharding."""
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type
    return aval.vma, aval.sharding.spec.unreduced, aval.sharding.spec.reduced


def _unreduced_manual_axes(aval: Any) -> frozenset[Any]:
    if hasattr(aval, "manual_axis_type"):
        return aval.manual_axis_type.unreduced
    return frozenset(aval.sharding.spec.unreduced).intersection(aval.sharding.mesh.manual_axes)


def barrier(tree: Any) -> Any:
    """`lax.optimization_barrier`, except that each array keeps its type.

    JAX's own gives all its results the mesh axes that any of its operands varies along.
    """
    leaves, structure = jax.tree.flatten(tree)
    alike: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if jax.typeof(leaf).dtype != jax.dtypes.float0:
            alike.setdefault(_manual_type(jax.typeof(leaf)), []).append(i)
    for group in alike.values():
        for i, passed in zip(group, jax.lax.optimization_barrier([leaves[i] for i in group])):
            leaves[i] = passed
    return structure.unflatten(leaves)


def summed(value: Any) -> Any:
    """An array whole, if it is *unreduced*: each device then holds one term of it, and only linear operations work."""
    if not isinstance(value, jax.Array) or not isinstance(aval := jax.typeof(value), jax.core.ShapedArray):
        return value
    if axes := _unreduced_manual_axes(aval):
        value = jax.lax.psum(value, tuple(sorted(axes, key=str)))
    if aval.sharding.spec.unreduced or aval.sharding.spec.reduced:
        spec = jax.P(*getattr(aval.sharding.spec, "partitions", aval.sharding.spec))
        value = jax.sharding.reshard(value, jax.NamedSharding(aval.sharding.mesh, spec))
    return value


def in_device_memory(value: Any) -> Any:
    """A traced array that can be computed with, though it may have been offloaded to the host."""
    is_offloaded = jax.typeof(value).memory_space == jax.memory.Space.Host
    return jax.device_put(value, jax.memory.Space.Device) if is_offloaded else value


def register_unreduced_rule(primitive: core.Primitive, rule: Callable[..., Sequence[Any]]) -> None:
    """Newer JAX replaces each operation on an unreduced array before it compiles. `rule` gives the replacement."""
    methods: Any = primitive
    methods.is_high = lambda *avals, **_: any(aval.is_high for aval in avals)
    methods.to_lojax = rule


def on_terms(fun: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any]) -> list[Any]:
    """For such a rule: apply a function whose results are like its arguments to the plain arrays behind `values`."""
    avals: list[Any] = [jax.typeof(value) for value in values]
    results = fun([aval.lower_val(value)[0] for aval, value in zip(avals, values)])
    return [aval.raise_val(result) for aval, result in zip(avals, results)]


def under_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """Trace under an abstract mesh, unless there is none or it is the current one."""
    if mesh.empty or mesh == jax.sharding.get_abstract_mesh():
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def custom_closed_over(eqn: core.JaxprEqn) -> int:
    """How many of a custom call's first operands are values that its function closes over. No rule covers those."""
    op = hijax.operation(eqn)
    return eqn.params["num_consts"] if op is None else sum(hijax.closed_over(op))


def custom_argument(eqn: core.JaxprEqn, position: int) -> str:
    """The name of the parameter of a custom function that an operand stands for, as far as JAX still knows it."""
    position -= custom_closed_over(eqn)
    count = len(eqn.invars) - custom_closed_over(eqn)
    for info in (_function_info(eqn), getattr(eqn.params.get("fwd_jaxpr_thunk"), "debug_info", None)):
        if info and info.arg_names and len(names := [name for name in info.arg_names if name]) == count:
            return names[position]
    return f"argument {position}"


def _running_code() -> Iterator[types.CodeType]:
    """The code of each frame on this thread's stack. JAX has no other way to tell what a trace is for."""
    return (frame.f_code for frame, _ in walk_stack(sys._getframe()))


def is_tracing_loop() -> bool:
    """Whether the body of a `scan` or `while_loop` is being traced."""
    loops = os.path.join("jax", "_src", "lax", "control_flow", "loops.py")
    return any(code.co_filename.endswith(loops) for code in _running_code())


def is_transposing() -> bool:
    """Whether `jax.linear_transpose` is tracing its function."""
    api = inspect.getfile(inspect.unwrap(jax.linear_transpose))
    return any(code.co_filename == api and code.co_name.endswith("linear_transpose") for code in _running_code())


def is_live(tracer: jax.core.Tracer) -> bool:
    """Whether a tracer belongs to a transformation that is under way, and not to one that has ended."""
    trace = current_trace()
    while trace is not None and trace is not tracer._trace:
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_from_current_trace(tracer: jax.core.Tracer) -> bool:
    return tracer._trace is current_trace()


def optimizer_takes_every_variable(flax_version: str) -> bool:
    """Whether `nnx.Optimizer.update` fails on a gradient that has other variables than those which it trains."""
    return release(flax_version) < (0, 12, 1)


def is_debugging() -> bool:
    """Whether one of JAX's own debugging modes is on, in which a jitted function may run op by op."""
    return bool(jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit)  # pyright: ignore[reportAttributeAccessIssue]


def caches_compilations() -> bool:
    """Whether JAX's persistent compilation cache is on."""
    values = jax.config.values
    return bool(values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"])


@functools.cache
def device_request() -> Any:
    """A parameter for a primitive whose lowering needs to know the program's devices.

    JAX passes them on only if it finds a call such as `inspect_array_sharding` in some jaxpr among the parameters.
    """
    if jax.device_count() == 1:
        return None
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(lambda x: jax.debug.inspect_array_sharding(x, callback=print))(0)


def is_untransformed() -> bool:
    """Whether no JAX transformation at all is under way."""
    state = trace_state()
    with jax.core.eval_context():
        return state == trace_state()
