"""Guesses which of a step's results is the loss, for a user who hasn't said with `loss=`."""

import re
from typing import Any

import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey, KeyPath, keystr

from .flat import is_real_float


def find_losses(results: dict[int, tuple[KeyPath, Any]]) -> list[int]:
    """The positions of the losses, given the path and the value of each result that isn't state.

    They are the results with "loss" in their names; or else the first scalar that has no name; or else the only scalar.
    Other metrics are left out, and so are the parts of a loss whose total is there, since they may be non-finite in a
    healthy run. A precision or one class's loss may be 0 / 0, and a gradient's norm overflows under loss scaling.
    """
    floats = {i: path for i, (path, leaf) in results.items() if is_real_float(leaf)}
    if named := [i for i, path in floats.items() if names_a_loss(path)]:
        return [i for i in named if _last_name(floats[i]) in ("loss", "total_loss")] or named
    scalars = [i for i in floats if not jnp.shape(results[i][1])]
    unnamed = [i for i in scalars if not _last_name(floats[i])]
    if unnamed or len(scalars) == 1:
        return (unnamed or scalars)[:1]
    # Under `pmap`, or a `vmap` over seeds, the loss has one entry for each.
    return [i for i in floats if len(floats) == 1 and jnp.ndim(results[i][1]) == 1]


def _last_name(path: KeyPath) -> str:
    names = [key for key in path if isinstance(key, DictKey | GetAttrKey)]
    return keystr(tuple(names[-1:]), simple=True).lower()


def names_a_loss(path: KeyPath) -> bool:
    """True for `['loss']`, `.critic_loss` or `['losses']['kl']`, but not for `['loss_scale']`."""
    words = re.findall("[a-z]+", keystr(path).lower())
    return any(word.endswith(("loss", "losses")) for word in words) and not any("scal" in word for word in words)
