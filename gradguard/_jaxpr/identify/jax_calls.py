"""Finds the function of JAX's own that a call in a jaxpr came from, so that it can be traced again in 64 bits.

Many of JAX's functions look at the dtype while they are traced. In float32, `gamma` clamps its argument to 36, sums a
short series and builds the result from 23 bits of mantissa. Running those equations on 64-bit values gives float32's
answer, or a wrong one, so the Python function has to be called again.

A jaxpr keeps only the name of that function. Its static arguments are gone, and it may have been vmapped since. So
both are guessed, and a guess counts only if tracing it gives the computation that the call holds.
"""

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._jax.arrays import is_inexact, shape_and_dtype
from ..._jax.config import allow_promotion, enable_x64
from ..._jax.custom_rules import custom_name
from ..._jax.debug_info import argument_names_of, file_of, name_of, takes_closed_over
from ..._jax.equations import as_call_of, bind, is_high, jaxpr_and_consts, lowered_jaxpr, primitive_name, with_params
from ..._jax.source_files import numerical_functions_named
from ..._jax.tracebacks import traced_like
from ..._source.files import is_builtin
from ..interpreter import Interpreter
from ..sites import CUSTOM, Body, all_sites, binders, bodies
from .digests import PLAIN_CALLS, Digest, digests

MAX_GUESSES = 12  # at a function's static arguments, and at the vmaps around it; each costs one trace
MAX_VMAPS = 2  # around a function that doesn't broadcast its arguments by itself

# A high-level primitive, such as that of `jnp.frexp`, hides its constants.
_TIED_TO_DTYPE = frozenset({"bitcast_convert_type", "nextafter", "call_hi_primitive"})
# The derivative rules of these primitives hold thresholds, series or constants for one dtype.
_SLOPE_BY_DTYPE = frozenset("acosh asinh atan2 bessel_i0e bessel_i1e cbrt erf erf_inv erfc exp2 log2".split())

FlatFunction = Callable[..., list[Any]]
Program = tuple[core.Jaxpr, list[Any]]  # with the values of its constants


@dataclasses.dataclass(frozen=True, eq=False)
class OriginalFunction:
    """The function that a call came from.

    Attributes:
        fun: Takes the call's operands, in any floating-point dtype.
        outputs: For each result of the call, its position among those of `fun`. It is None for a value that
            differentiation has added to the call, to keep it for the backward pass.
        values: How many floating-point results `fun` has.
    """

    fun: FlatFunction
    outputs: tuple[int | None, ...]
    values: int = 1

    @property
    def is_differentiated(self) -> bool:
        return None in self.outputs

    def __call__(self, *operands: Any) -> list[Any]:
        # With 64-bit types on, JAX would promote an int32 argument to float32.
        if not any(_is_narrow_float(jax.typeof(x)) for x in operands):
            operands = tuple(jnp.asarray(x, np.int64) if jax.typeof(x).dtype == np.int32 else x for x in operands)
        results = self.fun(*operands)
        return [None if i is None else results[i] for i in self.outputs]


_found: weakref.WeakKeyDictionary[core.Jaxpr, OriginalFunction | None] = weakref.WeakKeyDictionary()


def original_of(eqn: core.JaxprEqn) -> OriginalFunction | None:
    """The function to call again in 64 bits, if an equation is one of JAX's functions that may depend on the dtype."""
    if eqn.primitive.name in _SLOPE_BY_DTYPE and _is_narrow_float(eqn.outvars[0].aval):
        return _of_primitive(eqn.primitive, tuple(eqn.params.items()))
    if primitive_name(eqn) not in PLAIN_CALLS:
        return None
    (body,) = bodies(eqn)
    if body.jaxpr not in _found:
        _found[body.jaxpr] = _search(body) if _may_depend_on_dtype(body) else None
    return _found[body.jaxpr]


@functools.cache
def _of_primitive(primitive: core.Primitive, params: tuple[tuple[str, Any], ...]) -> OriginalFunction:
    return OriginalFunction(lambda *operands: [primitive.bind(*operands, **dict(params))], (0,))


def with_calls_kept(closed: Any) -> Any:
    """A jaxpr with a `jit` around each custom call that may depend on the dtype. The same object if it has none.

    Where JAX replaces a high-level primitive, it also dissolves all custom calls, but no `jit`.
    """

    def kept(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
        if primitive_name(eqn) not in CUSTOM or not _may_depend_on_dtype(bodies(eqn)[0]):
            return None if bodies(eqn) else eqn

        def call(*operands: Any) -> list[Any]:
            with traced_like(eqn, eqn.source_info.traceback):
                return bind(eqn, operands)

        call.__name__ = custom_name(eqn)
        return as_call_of(eqn, jax.jit(call))

    return with_params(closed, lambda eqn: {}, kept)


def has_inexact_constants(jaxpr: core.Jaxpr, consts: Sequence[Any]) -> bool:
    """Whether a program may have been written for one dtype. One that holds only numbers such as 0.5 and 3 was not."""
    if any(site.name in _TIED_TO_DTYPE for site in all_sites(jaxpr)):
        return True
    return not all(np.isinf(x) or (abs(x) < 2**24 and (8 * x).is_integer()) for x in _numbers(jaxpr, consts))


def _may_depend_on_dtype(body: Body) -> bool:
    inputs = binders(body.jaxpr)[len(body.consts) :]
    # An interpreter that has opened a call gives it gradguard's own file, and keeps the name.
    if not is_builtin(file_of(body.jaxpr)) or not any(_is_narrow_float(var.aval) for var in inputs):
        return False
    if not numerical_functions_named(name_of(body.jaxpr)):
        return False
    # A custom call's tables of coefficients are its operands, and so can't be looked at.
    return takes_closed_over(body.jaxpr) or has_inexact_constants(body.jaxpr, body.consts)


def _search(body: Body) -> OriginalFunction | None:
    """Try JAX's functions that have the body's name, until one traces to the same computation."""
    avals: list[Any] = [var.aval for var in binders(body.jaxpr)[len(body.consts) :]]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    shapes = list(map(shape_and_dtype, avals))
    inner: list[Any] = [var.aval for site in all_sites(body.jaxpr) for var in site.eqn.outvars]
    had_x64 = any(str(getattr(aval, "dtype", "")) in ("float64", "int64") for aval in [*avals, *inner])
    with enable_x64(had_x64), allow_promotion(), jax.disable_jit(False):
        program = body.jaxpr, body.consts
        if is_high(body.jaxpr):
            evaluated = functools.partial(Interpreter(body.jaxpr), *body.consts)
            program = _trace(evaluated, shapes) or program
        for fun in numerical_functions_named(name_of(body.jaxpr)):
            dynamic = _array_parameters(fun, argument_names_of(body.jaxpr), len(shapes))
            first = len(shapes) - len(dynamic)  # any inputs before that are constants that the function closes over
            if found := _search_arguments(fun, dynamic, program, shapes[first:]):
                return dataclasses.replace(found, fun=functools.partial(_on_operands, found.fun, body.operands[first:]))
    return None


def _on_operands(fun: FlatFunction, positions: Sequence[int], *operands: Any) -> list[Any]:
    return fun(*(operands[i] for i in positions))


def _search_arguments(
    fun: Callable[..., Any], dynamic: Sequence[str], program: Program, shapes: Sequence[jax.ShapeDtypeStruct]
) -> OriginalFunction | None:
    """How `fun` was called to give a program, whose last inputs are its `dynamic` parameters."""
    wanted, numbers = _results(program, len(dynamic)), _numbers(*program)
    # A static integer, such as the order of a polynomial, tends to show up among the program's constants.
    integers = sorted({0, 1, 2, *(int(abs(x)) for x in numbers if abs(x) < 1000 and x == int(x))})
    for guess in itertools.islice(_with_static_arguments(fun, dynamic, integers), MAX_GUESSES):
        mapped = (_vmapped(guess, [shape.shape for shape in shapes], depth) for depth in range(1, MAX_VMAPS + 1))
        candidates = itertools.chain([guess], _broadcasting(guess, shapes, *wanted[0]), *mapped)
        for candidate in itertools.islice(candidates, MAX_GUESSES):
            if (traced := _trace(candidate, shapes)) is None:
                continue
            found = _results(traced, len(dynamic))
            outputs = tuple(found.index(result) if result in found else None for result in wanted)
            if set(outputs) != {None}:
                values = sum(is_inexact(var.aval) for var in traced[0].outvars)
                return OriginalFunction(candidate, outputs, values)
            if not _numbers(traced[0], ()) <= numbers:
                break  # this guess has constants that the program lacks, and no vmap would change those
    return None


def _results(program: Program, arguments: int) -> list[tuple[Digest, tuple[int, ...]]]:
    """The digest and the shape of each output of a program."""
    avals: list[Any] = [var.aval for var in program[0].outvars]
    return list(zip(digests(*program, arguments), (aval.shape for aval in avals)))


def _is_narrow_float(aval: Any) -> bool:
    return is_inexact(aval) and jnp.finfo(aval.dtype).bits < 64


def _numbers(jaxpr: core.Jaxpr, consts: Sequence[Any]) -> set[float]:
    """The constants of a program, at any depth, apart from NaN."""
    values = list(consts)
    for site in all_sites(jaxpr):
        values += [atom.val for atom in site.eqn.invars if isinstance(atom, core.Literal)]
        values += [const for body in bodies(site.eqn) for const in body.consts]
    arrays = [np.asarray(value) for value in values if _is_concrete_number(value)]
    entries = {float(x) for array in arrays for x in np.unique(array.real.astype(np.float64))}
    return {x for x in entries if not np.isnan(x)}


def _is_concrete_number(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and jnp.issubdtype(jax.typeof(value).dtype, jnp.number)


def _array_parameters(fun: Callable[..., Any], names: Sequence[str], operands: int) -> list[str]:
    """The parameters that a call's operands were given for. A transformation loses the `names` that JAX has noted."""
    parameters = inspect.signature(fun).parameters
    if names and set(names) <= parameters.keys():
        return list(names)
    return [name for name, parameter in parameters.items() if not _is_annotated(parameter, int, bool)][:operands]


def _with_static_arguments(
    fun: Callable[..., Any], dynamic: Sequence[str], integers: Sequence[int]
) -> Iterator[FlatFunction]:
    """`fun` as a function of the `dynamic` parameters, with each guess at its other arguments."""
    signature = inspect.signature(fun)
    choices: dict[str, Sequence[Any]] = {}
    for name, parameter in signature.parameters.items():
        if name in dynamic:
            continue
        if _is_annotated(parameter, bool):
            choices[name] = (False, True)
        elif parameter.default is parameter.empty:
            choices[name] = integers if _is_annotated(parameter, int) else [None, *integers]

    def call(static: dict[str, Any], *arrays: Any) -> list[Any]:
        arguments = inspect.BoundArguments(signature, static | dict(zip(dynamic, arrays)))  # pyright: ignore[reportArgumentType]
        return jax.tree.leaves(fun(*arguments.args, **arguments.kwargs))

    for values in itertools.product(*choices.values()):
        yield functools.partial(call, dict(zip(choices, values)))


def _is_annotated(parameter: inspect.Parameter, *kinds: type) -> bool:
    """Whether a parameter has one of these types, by its annotation or its default."""
    return any(parameter.annotation in (kind, kind.__name__) or type(parameter.default) is kind for kind in kinds)


def _broadcasting(
    fun: FlatFunction, inputs: Sequence[jax.ShapeDtypeStruct], result: Digest, shape: tuple[int, ...]
) -> Iterator[FlatFunction]:
    """The guess that `fun` is elementwise: under any vmaps it is then itself, on arguments broadcast like its result.

    This yields nothing if the axes of the `result` rule that out.
    """
    # For each input, the axes of the result that its own axes run along.
    places = [[axis.axis for axis in sorted(result.axes) if axis.source == position] for position in range(len(inputs))]
    if [len(own) for own in places] != [x.ndim for x in inputs]:
        return

    def laid_out(x: Any, own: list[int]) -> Any:
        return jax.lax.broadcast_in_dim(jnp.transpose(x, np.argsort(own).tolist()), shape, sorted(own))

    yield lambda *args: fun(*map(laid_out, args, places))


def _vmapped(fun: FlatFunction, shapes: Sequence[tuple[int, ...]], depth: int) -> Iterator[FlatFunction]:
    """A function under `depth` vmaps, in the ways that the shapes of its arguments allow."""
    if not depth:
        yield fun
        return
    for axis in range(max(map(len, shapes), default=0)):
        for axes in itertools.product(*([axis, None] if axis < len(shape) else [None] for shape in shapes)):
            if len({shape[axis] for shape, own in zip(shapes, axes) if own is not None}) != 1:
                continue
            unbatched = [shape if own is None else shape[:axis] + shape[axis + 1 :] for shape, own in zip(shapes, axes)]
            for inner in _vmapped(fun, unbatched, depth - 1):
                yield from (jax.vmap(inner, axes, result_axis) for result_axis in {0, axis})


def _trace(fun: FlatFunction, shapes: Sequence[jax.ShapeDtypeStruct]) -> Program | None:
    try:
        return jaxpr_and_consts(lowered_jaxpr(fun, shapes))
    except Exception:  # a wrong guess may fail with any exception
        return None
