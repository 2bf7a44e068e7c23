"""A failing step's arguments and report, in a file: a zip of one JSON manifest and each array's raw bytes."""

import contextlib
import itertools
import json
import math
import os
import struct
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from .._calls.call import Call
from .._jax.arrays import is_array
from .._report import Report, check_version, printable
from .._report.storage import schema
from .._report.storage.files import write_atomically
from .._report.storage.schema import Damaged
from .._settings import settings
from .channel import warn

FORMAT, VERSION = "gradguard-capture", 1
SUFFIX = ".gradguard"
MAX_DEPTH = 200  # levels of a pytree: far more than a model has, and well within Python's recursion limit
MAX_AXES = 64  # NumPy's limit
MAX_EMPTY_SPAN = 2**40  # for the other axes of an empty array, which the file's size doesn't bound; XLA multiplies them

_counter = itertools.count()
_warned: set[Any] = set()


def _encode(value: Any, arrays: list[np.ndarray]) -> dict[str, Any]:
    """A pytree as JSON. A node of the user's own class keeps its name and its children, but not its code."""
    if is_array(value):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        arrays.append(np.asarray(jax.random.key_data(value) if is_key else value))
        node = {"type": "array", "index": len(arrays) - 1, "dtype": arrays[-1].dtype.name, "shape": arrays[-1].shape}
        return node | ({"key": str(jax.random.key_impl(value))} if is_key else {})
    if value is None or type(value) in (bool, int, str):
        return {"type": "plain", "value": value}
    if type(value) in (float, complex):
        return {"type": type(value).__name__, "value": repr(value)}
    if type(value) in (list, tuple):
        return {"type": type(value).__name__, "items": [_encode(item, arrays) for item in value]}
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {"type": "dict", "keys": sorted(value), "items": [_encode(value[key], arrays) for key in sorted(value)]}
    children, tree = jax.tree.flatten_with_path(value, is_leaf=lambda child: child is not value)
    if jax.tree_util.treedef_is_leaf(tree) and children and children[0][1] is value:
        return {"type": "opaque", "name": type(value).__qualname__}
    keys, items = (
        [jax.tree_util.keystr(path) for path, _ in children],
        [_encode(child, arrays) for _, child in children],
    )
    return {"type": "node", "name": type(value).__qualname__, "keys": keys, "items": items}


def save(path: Path, args: Any, kwargs: Any, report: Report) -> None:
    """Write a capture. The file appears whole or not at all."""
    arrays: list[np.ndarray] = []
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "report": report.to_dict(),
        "call": _encode((args, kwargs), arrays),
    }
    text = json.dumps(manifest)
    schema.check_size("its manifest", len(text))
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("manifest.json", text)
        for i, array in enumerate(arrays):
            with archive.open(f"arrays/{i}", "w", force_zip64=True) as member:
                member.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def save_fault(make_call: Callable[[], Call], report: Report) -> None:
    """Capture a fault as the settings ask. Whatever stands in the way is a warning, once."""
    folder = settings.capture_dir
    assert folder is not None
    try:
        call = make_call()
        size = sum(x.size * x.dtype.itemsize for x in call.arrays if is_array(x))
        folder.mkdir(parents=True, exist_ok=True)
        if len(list(folder.glob("*" + SUFFIX))) >= settings.max_captures:
            raise OSError(f"it already holds max_captures={settings.max_captures} captures")
        if size > settings.max_capture_bytes:
            raise OSError(f"the arguments take {size} bytes, above max_capture_bytes={settings.max_capture_bytes}")
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(_counter)}{SUFFIX}"
        save(path, *call.arguments(call.arrays), report)
        report.findings[0].details["capture"] = str(path)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        if folder not in _warned:
            _warned.add(folder)
            warn(f"No capture was written to {folder}: {error}. Training goes on, and this is not said again.")


@dataclass(frozen=True)
class Capture:
    """What `load_capture` returns: the arguments of a step that failed, and its report.

    ```python
    from pathlib import Path

    before = gg.configure(capture_dir="captures")
    gg.checked_grad(jnp.sqrt, on_fault=print)(0.0)
    gg.configure(**before)

    capture = gg.load_capture(next(Path("captures").iterdir()))
    assert not gg.explain(jnp.sqrt)(*capture.args, **capture.kwargs).ok   # the fault, replayed
    ```

    Attributes:
        report: What was found when the step failed.
        args: The positional arguments of the checked function. Arrays that it closed over are not saved.
        kwargs: Its keyword arguments.
    """

    report: Report
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_LENGTH = schema.satisfies(lambda value: schema.is_integer(value) and value >= 0, "an integer from 0")
_ARRAY = schema.fields({"index": _LENGTH, "dtype": schema.TEXT, "shape": schema.list_of(_LENGTH)}, {"key": schema.TEXT})
_NODES = {
    "array": _ARRAY,
    "plain": schema.fields({"value": schema.SCALAR}),
    "float": schema.fields({"value": schema.TEXT}),
    "complex": schema.fields({"value": schema.TEXT}),
    "opaque": schema.fields({}),
    "list": schema.fields({"items": schema.LIST}),
    "tuple": schema.fields({"items": schema.LIST}),
    "dict": schema.fields({"items": schema.LIST, "keys": schema.LIST}),
    "node": schema.fields({"items": schema.LIST, "keys": schema.list_of(schema.TEXT), "name": schema.TEXT}),
}
_NODE_TYPE = schema.fields({"type": schema.satisfies(lambda kind: kind in list(_NODES), "a type of node")})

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
def _blaming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged: {str(error) or 'it ends too early'}.") from error


class _Reader:
    """Reads and checks the parts of a capture. Its arrays never take more memory than the file has bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self.archive = zipfile.ZipFile(file)
        self.unread_bytes = os.fstat(file.fileno()).st_size

    def manifest(self) -> Any:
        if "manifest.json" not in self.archive.namelist():
            return None
        member = self.archive.getinfo("manifest.json")
        if member.file_size > schema.MAX_JSON_BYTES:
            raise Damaged(f"its manifest is too large: the limit is {schema.MAX_JSON_BYTES >> 20} MiB")
        # With any other method, zipfile unpacks without a bound, whatever size the member claims.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged("its manifest is compressed by an unknown method")
        with self.archive.open(member) as stream:
            return schema.parse(stream.read(member.file_size + 1))

    def load(self, node: Any, place: str, depth: int = 0) -> None:
        """Check a tree of nodes, and set the "value" of each leaf to the Python value or array that it stands for."""
        if depth > MAX_DEPTH:
            raise Damaged(f"its arguments are nested too deeply: the limit is {MAX_DEPTH} levels")
        _NODE_TYPE(node, place)
        kind = node["type"]
        _NODES[kind](node, place)
        if kind == "array":
            node["value"] = self._array(node, place)
        elif kind == "float":
            node["value"] = float(node["value"])
        elif kind == "complex":
            node["value"] = complex(node["value"])
        elif kind in ("list", "tuple", "dict", "node"):
            if kind in ("dict", "node"):
                _check_keys(node, place)
            for i, item in enumerate(node["items"]):
                self.load(item, f"{place}.items[{i}]", depth + 1)

    def _array(self, node: dict[str, Any], place: str) -> Any:
        shape, member = node["shape"], self.archive.getinfo(f"arrays/{node['index']}")
        # NumPy would read other text as the description of a record or a subarray.
        dtype = jnp.dtype(node["dtype"]) if node["dtype"].isidentifier() else None
        if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
            raise Damaged(f"{place} has the dtype {node['dtype'][:40]!r}, which doesn't hold numbers")
        if len(shape) > MAX_AXES or (0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_SPAN):
            raise Damaged(f"{place} has an impossible shape")
        if member.compress_type != zipfile.ZIP_STORED:
            raise Damaged(f"{member.filename} is compressed")
        if not member.file_size == member.compress_size == math.prod(shape) * dtype.itemsize:
            raise Damaged(f"{member.filename} does not have the size that its shape {shape} needs")
        self.unread_bytes -= member.file_size
        if self.unread_bytes < 0:
            raise Damaged("its arrays claim more bytes than the file has")
        array = np.frombuffer(self.archive.read(member), dtype).reshape(shape)
        if "key" in node:
            return jax.random.wrap_key_data(array, impl=node["key"])
        return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(dtype) == dtype else array


def _check_keys(node: dict[str, Any], place: str) -> None:
    keys = node["keys"]
    if len(keys) != len(node["items"]):
        raise Damaged(f"{place} has {len(keys)} keys for {len(node['items'])} items")
    # JAX sorts a dict's keys, so they are all of one type.
    if node["type"] == "dict" and (
        {type(key) for key in keys} not in (set(), {str}, {int}) or len(set(keys)) < len(keys)
    ):
        raise Damaged(f"{place}.keys should be distinct, and all text or all integers")


_NOTHING: Any = object()


def _decode(node: dict[str, Any], like: Any) -> Any:
    """The pytree of a node that `_Reader.load` has been through."""
    kind = node["type"]
    if kind in ("array", "plain", "float", "complex"):
        return node["value"]
    if kind == "opaque":
        return None if like is _NOTHING else like
    items = node["items"]
    if like is _NOTHING or like is None:
        children = [_decode(item, _NOTHING) for item in items]
        return {"list": list, "tuple": tuple}.get(kind, lambda xs: dict(zip(node["keys"], xs)))(children)
    parts, tree = jax.tree.flatten(like, is_leaf=lambda child: child is not like)
    if len(parts) != len(items) or (parts and parts[0] is like):
        stored = printable(node.get("name", kind))
        raise ValueError(f"like= has a {type(like).__name__} where the capture has a {stored} of {len(items)} parts.")
    return tree.unflatten([_decode(item, part) for item, part in zip(items, parts)])


def load_capture(path: str | os.PathLike[str], like: tuple[Any, ...] | None = None) -> Capture:
    """Read a capture. No code is stored in one, and none runs.

    ```python
    from pathlib import Path

    before = gg.configure(capture_dir="captures")
    gg.checked_grad(jnp.sqrt, on_fault=print)(0.0)
    gg.configure(**before)

    capture = gg.load_capture(next(Path("captures").iterdir()))
    print(capture.report, capture.args)
    ```

    Args:
        path: A file written under `gg.configure(capture_dir=...)`.
        like: Positional arguments of the same structure, needed to rebuild classes such as Equinox modules. Their
            arrays are ignored, and None will do for a plain argument. Without it, such objects load as dicts.

    Returns:
        A `Capture`, with the report and the arguments.

    Raises:
        ValueError: If the file is damaged, is not a capture, has a newer version, or doesn't fit `like`.
    """
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a gradguard capture.")
        with _blaming(path):
            reader = _Reader(file)
            manifest = reader.manifest()
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{path} is not a gradguard capture.")
        with _blaming(path):
            schema.fields({"version": schema.POSITIVE})(manifest, "manifest")
        check_version(path, manifest["version"], VERSION)
        with _blaming(path):
            schema.fields({"report": schema.OBJECT, "call": schema.OBJECT})(manifest, "manifest")
            call = manifest["call"]
            reader.load(call, "call")
            if call["type"] != "tuple" or [part["type"] for part in call["items"]] != ["tuple", "dict"]:
                raise Damaged("its call is not a pair of positional and keyword arguments")
    report = Report.from_dict(manifest["report"])
    args, kwargs = _decode(call, _NOTHING if like is None else (tuple(like), None))
    return Capture(report, args, kwargs)
