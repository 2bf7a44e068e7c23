"""A small cache for values that take more than their key to compute."""

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class LruCache(Generic[_Value]):
    """Keeps the `size` values that were used last. It is read in every healthy step, so it hashes a key only once."""

    def __init__(self, size: int = 64) -> None:
        self._cell: Callable[[Hashable], list[_Value]] = functools.lru_cache(size)(lambda key: [])

    def get(self, key: Hashable, compute: Callable[[], _Value]) -> _Value:
        cell = self._cell(key)
        if not cell:
            cell.append(compute())
        return cell[0]
