"""Whether a kink of an excerpt is a kink of the step, or does nothing in it.

    jnp.cos(jnp.linalg.norm(v, keepdims=True) @ frequencies)

At 0 this is smooth, though an excerpt that ends at the product has a kink. The norm's cotangent is 0 there, and isn't
nearby. The usual slope of 0 is then right at best by chance, so such a step has to be tested as a whole.
"""

from typing import Any

import numpy as np

from ...._jax.arrays import is_floating
from ...._jaxpr.finiteness import to_host
from ...._repair.limit_rule import inward_direction
from ...._replay.replay import Replay
from ...._replay.runner import Runner
from ...._replay.sharded import sharded_like
from ..nearby import nonzero_size
from .alignment import AFTER
from .cut import StepExcerpt
from .programs import evaluate, traced_subject

STEP = 1e-4  # relative to each parameter; float32 still resolves it
# A cotangent is steady if that step changes it by less than this share of itself, or by this of the typical one.
STEADY, NEGLIGIBLE = 0.1, 0.01


def has_steady_cotangents(excerpt: StepExcerpt) -> bool:
    """Whether those results of the edit that are 0, as a norm is at its kink, get the same cotangents nearby."""
    version = excerpt.alignment.versions[AFTER]
    results = {new for change in excerpt.changes for _, new in change.outputs}
    slots = [slot for slot in sorted(results & version.differentiated) if is_floating(version.graph.avals[slot])]
    if not slots:
        return False
    inputs, count = list(version.values), len(version.outputs)

    # The gradient of a zero that is added to a value is that value's cotangent.
    def with_zeros_added(*args: Any) -> list[Any]:
        added = dict(zip(slots, args[len(inputs) :]))
        return evaluate(version, version.nodes, dict(zip(inputs, args)), [*version.outputs, *slots], added)

    zeros = [np.zeros(version.graph.avals[slot].shape, version.graph.avals[slot].dtype) for slot in slots]
    probes = range(len(inputs), len(inputs) + len(slots))
    subject = traced_subject(with_zeros_added, [*version.values.values(), *zeros], list(probes), differentiated=count)
    replay = Replay(subject, gradient=True)
    run = Runner(replay.jaxpr, range(count, len(replay.jaxpr.outvars)), compiled=False)

    values, first = replay.values, len(replay.constants) + subject.traced.closed
    here = list(map(to_host, run(values)))
    random = np.random.default_rng(0)
    for position in (first + inputs.index(slot) for slot in version.parameters):
        x = to_host(values[position])
        steps = STEP * (0.5 + random.random(x.shape, np.float32)) * inward_direction(x, nonzero_size(x), np)
        values[position] = sharded_like(values[position], np.asarray(x + steps, values[position].dtype))
    nearby = list(map(to_host, run(values)))

    at_kinks = [value == 0 for value in here[: len(slots)]]
    old, new = (np.concatenate([x[mask] for x, mask in zip(each[len(slots) :], at_kinks)]) for each in (here, nearby))
    allowed = STEADY * np.abs(old) + NEGLIGIBLE * nonzero_size(old) * (old != 0)
    return bool(old.size and np.all(np.abs(new - old) <= allowed))
