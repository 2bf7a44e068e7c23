"""Running the user's PyTorch objects on other values, and leaving them as they were."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch


@contextlib.contextmanager
def with_data(tensors: Sequence[torch.Tensor], stand_ins: Sequence[torch.Tensor]) -> Iterator[None]:
    """Give tensors other data and no gradient. They stay the same objects, so that closures see the change."""
    before = [(tensor.data, tensor.grad) for tensor in tensors]
    try:
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            tensor.grad, tensor.data = None, stand_in
        # After a change in place, even of a stand-in, a graph that the user still holds would refuse `backward`.
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(tensors)):
            yield
    finally:
        for tensor, (data, gradient) in zip(tensors, before):
            tensor.grad, tensor.data = None, data
            tensor.grad = gradient


@contextlib.contextmanager
def keeping_attributes(objects: Iterable[object]) -> Iterator[None]:
    """Undo all assignments to some objects' attributes, and all changes to the dicts, lists and sets among those.

    A forward pass may cache a table, which would then be in 64 bits, or register a buffer, or switch the mode.
    """
    containers = [vars(each) for each in objects]
    containers += [value for each in containers for value in each.values() if isinstance(value, dict | list | set)]
    before = list(map(copy.copy, containers))
    try:
        yield
    finally:
        for container, content in zip(containers, before):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


@contextlib.contextmanager
def keeping_random_state(device: torch.device, seed: int | None) -> Iterator[None]:
    """Put back the global generators of PyTorch, NumPy and Python. So every run draws the same numbers, too."""
    states = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
