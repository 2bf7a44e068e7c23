"""The axis names that a jaxpr's collectives refer to, such as "batch" in `lax.pmean(x, "batch")`.

JAX records each as an effect of the jaxpr, but doesn't export that effect's class. So it is recognised by its name.
"""

from typing import Any

from jax.extend import core


def free_axis_names(jaxpr: core.Jaxpr) -> list[Any]:
    """Those that something around the jaxpr must bind, such as a `vmap` with an `axis_name`."""
    effects: list[Any] = [effect for effect in jaxpr.effects if type(effect).__name__ == "NamedAxisEffect"]
    return sorted((effect.name for effect in effects), key=str)
