"""The file format of a capture: a zip of `manifest.json`, and of each array's raw bytes as `arrays/N`.

The manifest holds the report, and the call's `(args, kwargs)` as a tree of the `_Saved...` classes below. In JSON, each
is an object whose "type" is the class's tag. No code is stored, so reading a capture runs none.
"""

import contextlib
import json
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from .._jax.arrays import is_array, is_key
from .._report import Report, printable
from .._report.storage.files import write_atomically
from .._report.storage.reading import (
    MAX_JSON_BYTES,
    Damaged,
    JsonScalar,
    Version,
    check_size,
    check_version,
    parse,
    validate,
)

FORMAT, VERSION = "gradguard-capture", 1
MAX_DEPTH = 200  # levels of a pytree: far more than a model has, and well within Python's recursion limit
MAX_AXES = 64  # NumPy's limit
MAX_EMPTY_SPAN = 2**40  # for the other axes of an empty array, which the file's size doesn't bound; XLA multiplies them

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _SavedArray(msgspec.Struct, tag="array", omit_defaults=True):
    index: _Count
    dtype: str
    shape: list[_Count]
    key: str | None = None  # if the array is a PRNG key's data, the name of the key's implementation


class _SavedScalar(msgspec.Struct, tag="plain"):
    value: JsonScalar


class _SavedFloat(msgspec.Struct, tag="float"):
    value: str  # its `repr`, since JSON has no NaN


class _SavedComplex(msgspec.Struct, tag="complex"):
    value: str


class _SavedOpaque(msgspec.Struct, tag="opaque"):
    """A leaf that can't be stored, such as a function. Only the name of its class is kept."""

    name: str = ""


class _SavedList(msgspec.Struct, tag="list"):
    items: "list[_Saved]"


class _SavedTuple(msgspec.Struct, tag="tuple"):
    items: "list[_Saved]"


class _SavedDict(msgspec.Struct, tag="dict"):
    keys: list[str | int]
    items: "list[_Saved]"

    def __post_init__(self) -> None:
        # JAX sorts a dict's keys, so they are all of one type.
        if len(set(map(type, self.keys))) > 1 or not len(set(self.keys)) == len(self.keys) == len(self.items):
            raise ValueError("there should be one distinct key for each item, and all text or all integers")


class _SavedObject(msgspec.Struct, tag="node"):
    """Any other pytree node, such as an Equinox module: the name of its class, and its children with their paths."""

    name: str
    keys: list[str]
    items: "list[_Saved]"

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.items):
            raise ValueError(f"there are {len(self.keys)} keys for {len(self.items)} items")


_SavedContainer = _SavedList | _SavedTuple | _SavedDict | _SavedObject
_Saved = _SavedArray | _SavedScalar | _SavedFloat | _SavedComplex | _SavedOpaque | _SavedContainer


def _encode(value: Any, arrays: list[np.ndarray]) -> _Saved:
    """Describe a pytree, and append its arrays to `arrays`."""
    if is_array(value):
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        arrays.append(array)
        key = str(jax.random.key_impl(value)) if is_key(value) else None
        return _SavedArray(len(arrays) - 1, array.dtype.name, list(array.shape), key)
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return _SavedScalar(value)
    if kind in (float, complex):
        return (_SavedFloat if kind is float else _SavedComplex)(repr(value))
    if kind in (list, tuple):
        return (_SavedList if kind is list else _SavedTuple)([_encode(item, arrays) for item in value])
    if kind is dict and all(type(key) in (str, int) for key in value):
        return _SavedDict(sorted(value), [_encode(value[key], arrays) for key in sorted(value)])
    children, _ = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)  # one level only
    if children and children[0][1] is value:
        return _SavedOpaque(kind.__qualname__)
    keys = [jax.tree_util.keystr(path) for path, _ in children]
    return _SavedObject(kind.__qualname__, keys, [_encode(child, arrays) for _, child in children])


def write_capture(path: Path, args: Any, kwargs: Any, report: Report) -> None:
    """Write a capture. The file appears whole or not at all."""
    arrays: list[np.ndarray] = []
    call = msgspec.to_builtins(_encode((args, kwargs), arrays))
    text = json.dumps({"format": FORMAT, "version": VERSION, "report": report.to_dict(), "call": call})
    check_size("its manifest", len(text))
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", text)
        for i, array in enumerate(arrays):
            with archive.open(f"arrays/{i}", "w", force_zip64=True) as member:
                member.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


# What zipfile, NumPy and JAX raise for bad bytes. A damaged offset gives an OSError, and a damaged flag that claims
# encryption or an unknown feature gives a RuntimeError.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    KeyError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def _errors_as_damage(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged: {str(error) or 'it ends too early'}.") from error


class _CaptureReader:
    """Reads and checks the parts of a capture. Its arrays never take more memory than the file has bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self._archive = zipfile.ZipFile(file)
        self._unread_bytes = os.fstat(file.fileno()).st_size

    def manifest(self) -> Any:
        if "manifest.json" not in self._archive.namelist():
            return None
        member = self._archive.getinfo("manifest.json")
        if member.file_size > MAX_JSON_BYTES:
            raise Damaged(f"its manifest is too large: the limit is {MAX_JSON_BYTES >> 20} MiB")
        # With any other method, zipfile unpacks without a bound, whatever size the member claims.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged("its manifest is compressed by an unknown method")
        with self._archive.open(member) as stream:
            return parse(stream.read(member.file_size + 1))

    def load_leaves(self, node: _Saved, depth: int = 0) -> Any:
        """Replace each leaf of a tree by the array or the Python value that it describes. An opaque one stays."""
        if depth > MAX_DEPTH:
            raise Damaged(f"its arguments are nested too deeply: the limit is {MAX_DEPTH} levels")
        match node:
            case _SavedArray():
                return self._array(node)
            case _SavedScalar():
                return node.value
            case _SavedFloat():
                return float(node.value)
            case _SavedComplex():
                return complex(node.value)
            case _SavedOpaque():
                return node
        return msgspec.structs.replace(node, items=[self.load_leaves(item, depth + 1) for item in node.items])

    def _array(self, node: _SavedArray) -> Any:
        member = self._archive.getinfo(f"arrays/{node.index}")
        # NumPy would read a name that isn't an identifier as the description of a record or a subarray.
        dtype = jnp.dtype(node.dtype) if node.dtype.isidentifier() else None
        if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
            raise Damaged(f"{member.filename} has the dtype {node.dtype[:40]!r}, which doesn't hold numbers")
        if len(node.shape) > MAX_AXES or (0 in node.shape and math.prod(filter(None, node.shape)) > MAX_EMPTY_SPAN):
            raise Damaged(f"{member.filename} has an impossible shape")
        if member.compress_type != zipfile.ZIP_STORED:
            raise Damaged(f"{member.filename} is compressed")
        if not member.file_size == member.compress_size == math.prod(node.shape) * dtype.itemsize:
            raise Damaged(f"{member.filename} does not have the size that its shape {node.shape} needs")
        self._unread_bytes -= member.file_size
        if self._unread_bytes < 0:
            raise Damaged("its arrays claim more bytes than the file has")
        array = np.frombuffer(self._archive.read(member), dtype).reshape(node.shape)
        if node.key is not None:
            return jax.random.wrap_key_data(jnp.asarray(array), impl=node.key)
        # Outside 64-bit mode JAX would round a float64 array, so that one stays NumPy's.
        return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(dtype) == dtype else array


def _rebuild(node: Any, like: Any) -> Any:
    """Turn a result of `load_leaves` into a pytree. `like` supplies its classes and opaque leaves, or is None."""
    if isinstance(node, _SavedOpaque):
        return like
    if not isinstance(node, _SavedContainer):
        return node
    if like is None:
        children = [_rebuild(item, None) for item in node.items]
        if isinstance(node, _SavedDict | _SavedObject):
            return dict(zip(node.keys, children))
        return children if isinstance(node, _SavedList) else tuple(children)
    parts, tree = jax.tree.flatten(like, is_leaf=lambda child: child is not like)
    if len(parts) != len(node.items) or (parts and parts[0] is like):
        stored = printable(getattr(node, "name", node.__struct_config__.tag))
        raise ValueError(
            f"like= has a {type(like).__name__} where the capture has a {stored} of {len(node.items)} parts."
        )
    return tree.unflatten([_rebuild(item, part) for item, part in zip(node.items, parts)])


def read_capture(path: str | os.PathLike[str], like: tuple[Any, ...] | None) -> tuple[Report, Any, Any]:
    """The report, the positional arguments and the keyword arguments in a capture. See `gg.load_capture`."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a gradguard capture.")
        with _errors_as_damage(path):
            reader = _CaptureReader(file)
            manifest = reader.manifest()
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{path} is not a gradguard capture.")
        with _errors_as_damage(path):
            version = validate(manifest.get("version"), Version, "manifest.version")
        check_version(path, version, VERSION)
        with _errors_as_damage(path):
            report = validate(manifest.get("report"), dict, "manifest.report")
            call = reader.load_leaves(validate(manifest.get("call"), _Saved, "manifest.call"))
            if not isinstance(call, _SavedTuple) or list(map(type, call.items)) != [_SavedTuple, _SavedDict]:
                raise Damaged("its call is not a pair of positional and keyword arguments")
    return Report.from_dict(report), *_rebuild(call, None if like is None else (tuple(like), None))
