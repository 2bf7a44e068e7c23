"""The check `sharding`: the program on one device, against the same on several.

A function that runs on a mesh is compared with its replay, in which each `shard_map` is a `vmap`. Any other gets the
first axis of its arguments split over the local devices, and XLA partitions it.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._delivery.deadline import spanned_devices
from ..._jax.arrays import is_concrete, is_key, wrap_key_data
from ..._jax.config import enable_x64
from ..._jax.meshes import shard_map_axes
from ..._jaxpr.devices import current_device, devices_of
from ..._jaxpr.interpreter import Choose, Interpreter
from ..._jaxpr.sites import Site, all_sites, bodies
from ..._replay.float64_run import on_host
from ..._replay.runner import Runner
from ..._report.evidence.itself import Mismatch, SelfCheck, WaysDisagree
from .baseline import Baseline, Conclusions, NotCompared
from .compiler import blame_compiler
from .jitted import Jitted, Results
from .search import guilty_lines


def sharded_against_one_device(baseline: Baseline) -> Conclusions:
    baseline.require_repeatable()
    arrays = [*baseline.arguments, *baseline.results.arrays]
    if spanned_devices(arrays):
        raise NotCompared("the arguments are spread over several processes")
    if any(len(devices_of(array)) > 1 for array in arrays):
        single, jitted, sharded = _on_one_device(baseline), baseline.jitted, baseline.results
    else:
        single, (jitted, sharded) = baseline.results, _partitioned(baseline)

    agreements = []
    for copy, results in enumerate(_copies(sharded)):
        verdict = baseline.judge(single, results)
        if isinstance(verdict, Mismatch):
            found = WaysDisagree(SelfCheck.SHARDING, verdict, copies_differ=copy > 0)
            yield from _explain(found, baseline, single, jitted)
            return
        agreements.append(verdict)
    devices = max(len(devices_of(array)) for array in [*jitted.arguments, *sharded.arrays])
    yield dataclasses.replace(max(agreements, key=lambda agreement: agreement.gap), devices=devices)


def _on_one_device(baseline: Baseline) -> Results:
    program = baseline.program
    values = [on_host(value, widen=False) for value in program.replay.values]
    return Results(Runner(program.replay.jaxpr, program.positions, compiled=True)(values))


def _partitioned(baseline: Baseline) -> tuple[Jitted, Results]:
    devices = jax.local_devices(backend=current_device().platform)
    if len(devices) == 1:
        raise NotCompared("there is only one device")
    splits = [jnp.ndim(x) > 0 and jnp.size(x) > 0 and len(x) % len(devices) == 0 for x in baseline.arguments]
    if not any(splits):
        raise NotCompared(f"no argument is sharded, and none has a first axis that splits over {len(devices)} devices")
    mesh = jax.sharding.Mesh(np.array(devices), "devices")
    shardings = [jax.NamedSharding(mesh, jax.P("devices") if split else jax.P()) for split in splits]
    try:
        jitted = Jitted(baseline.jitted.function(), jax.device_put(baseline.arguments, shardings), baseline.mesh)
        return jitted, jitted.run()
    except Exception as error:
        raise NotCompared.because_of("it can't be run with sharded arguments", error) from error


def _copies(results: Results) -> Iterator[Results]:
    """The results as JAX shows them. Then, if devices hold different copies of one, the results with those copies."""
    yield results
    others = list(map(_other_copy, results.arrays))
    if any(other is not array for other, array in zip(others, results.arrays)):
        yield Results(others)


def _other_copy(array: Any) -> Any:
    """An array with the data of the devices that disagree with its first copy. If none does, the array itself."""
    if not is_concrete(array):
        return array
    numbers = jax.random.key_data(array) if is_key(array) else array
    shown, other = np.asarray(numbers), None
    for shard in numbers.addressable_shards:
        if np.asarray(shard.data).tobytes() != shown[shard.index].tobytes():
            other = shown.copy() if other is None else other
            other[shard.index] = shard.data
    if other is None:
        return array
    return wrap_key_data(jnp.asarray(other), array.dtype) if is_key(array) else other


def _explain(found: WaysDisagree, baseline: Baseline, single: Results, jitted: Jitted) -> Iterator[WaysDisagree]:
    def agrees(results: Results) -> bool:
        return all(baseline.agree_again(single, copy, found.mismatch) for copy in _copies(results))

    def removes(choose: Choose) -> bool:
        return agrees(jitted.changed(choose).run())

    yield found
    has_unchecked_map = any(map(_is_unchecked_map, all_sites(jitted.jaxpr)))
    if has_unchecked_map and removes(lambda site: _with_first_copy if _is_unchecked_map(site) else None):
        # There is no line if the function that is compared is itself the `shard_map`.
        lines = guilty_lines(jitted.jaxpr, _is_unchecked_map, _with_first_copy, removes)
        yield dataclasses.replace(found, lines=lines, is_unreplicated=True)
        return
    with enable_x64(True):
        in_64_bits = [results.summaries for results in _copies(jitted.in_64_bits().run())]
    yield (found := dataclasses.replace(found, is_rounding=all(map(baseline.equals_exact, in_64_bits))))

    if mesh := _automatic_mesh(jitted):
        rule = functools.partial(_replicated, jax.NamedSharding(mesh, jax.P()))
        if lines := guilty_lines(jitted.jaxpr, _is_partitioned_by_xla, rule, removes):
            yield dataclasses.replace(found, lines=lines, is_partitioned=True)
            return
    yield from blame_compiler(found, jitted, agrees)


def _automatic_mesh(jitted: Jitted) -> jax.sharding.Mesh | None:
    """The mesh of the arguments, if XLA is free to choose how each value is split over it."""
    meshes = [getattr(getattr(x, "sharding", None), "mesh", None) for x in jitted.arguments]
    mesh = next((mesh for mesh in meshes if mesh is not None and mesh.size > 1), None)
    return mesh if mesh is not None and not mesh.explicit_axes else None


def _is_partitioned_by_xla(site: Site) -> bool:
    return not bodies(site.eqn) and not any(outer.name == "shard_map" for outer in site.lineage)


def _replicated(whole: jax.NamedSharding, interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """Have each device compute all of an operation."""
    outs = interpreter.default(site, lax.with_sharding_constraint(args, whole))
    return lax.with_sharding_constraint(outs, whole)


def _is_unchecked_map(site: Site) -> bool:
    return site.name == "shard_map" and not site.eqn.params["check_vma"]


def _with_first_copy(interpreter: Interpreter, site: Site, args: list[Any]) -> list[Any]:
    """A `shard_map` whose results are made as replicated as its `out_specs` say, from the first device's copies."""
    params, axes = site.eqn.params, shard_map_axes(site.eqn)
    specs = list(params["out_specs"])

    def first_copies(outs: Sequence[Any]) -> list[Any]:
        copied = []
        for x, spec in zip(outs, specs):
            for axis in axes:
                if axis not in jax.tree.leaves(list(spec)):
                    x = lax.all_gather(x, axis)[0]
            copied.append(x)
        return copied

    options = {"mesh": params["mesh"], "axis_names": set(axes), "check_vma": False}
    return jax.shard_map(first_copies, in_specs=(specs,), out_specs=specs, **options)(interpreter.default(site, args))
