"""Writing to disk so that a failure, such as a full disk or a kill, never spoils what was there."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_NEW_FILE_MODE = 0o666  # what `open` asks for; the umask then takes permissions away
_OPEN_FILES = "/proc/self/fd"
_STDOUT, _STDERR = 1, 2


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but `path` keeps its old content until the new one is complete.

    The content goes to a temporary file, the draft, in the same folder, which then takes the file's name. A symbolic
    link is followed, and an existing file keeps its mode. What can't be replaced, such as a pipe, is written directly.
    """
    target = Path(os.path.realpath(path))
    try:
        existing = os.stat(path)
    except FileNotFoundError:
        existing = None
    if existing is not None and not _can_replace(target, existing):
        with open(path, "wb") as file:
            yield file
        return

    draft = target.with_name(f".gradguard-{secrets.token_hex(8)}.partial")
    try:
        with _create(draft) as file:
            if existing is not None:
                _copy_permissions(existing, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        _move(draft, target)
    except OSError as error:
        if error.filename == str(draft):
            error.filename = os.fspath(path)  # the user knows nothing of the draft
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _can_replace(target: Path, existing: os.stat_result) -> bool:
    if not stat.S_ISREG(existing.st_mode):
        return False
    # After `> out.txt`, /dev/stdout is a regular file. The shell would go on writing to the one that was replaced.
    for descriptor in (_STDOUT, _STDERR):
        with contextlib.suppress(OSError):  # the stream may be closed
            if os.path.samestat(existing, os.fstat(descriptor)):
                return False
    # A rename would get round a file's write protection, and needs a folder that can be written.
    return os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)


@contextlib.contextmanager
def _create(draft: Path) -> Iterator[BinaryIO]:
    """Open a new file. Where Linux allows, it has no name until it is complete, so even a kill leaves nothing."""
    descriptor = None
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):  # not every file system has unnamed files
            descriptor = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, _NEW_FILE_MODE)
    if descriptor is None:
        with open(draft, "xb") as file:
            yield file
        return
    with open(descriptor, "wb") as file:
        yield file
        # A hard link to its entry in /proc gives it a name. `os.link` follows that entry only if it gets `src_dir_fd`.
        open_files = os.open(_OPEN_FILES, os.O_RDONLY)
        try:
            os.link(str(descriptor), draft, src_dir_fd=open_files, follow_symlinks=True)
        finally:
            os.close(open_files)


def _copy_permissions(existing: os.stat_result, descriptor: int) -> None:
    if os.name != "posix":
        return
    # Only root may give a file away, and some file systems have neither owners nor modes.
    for owner, group in ((-1, existing.st_gid), (existing.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(existing.st_mode))


def _move(draft: Path, target: Path) -> None:
    try:
        os.replace(draft, target)
    except OSError as error:
        # A file that is mounted into a container, or another user's in /tmp, may be written but not replaced.
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        shutil.copyfile(draft, target)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with write_atomically(path) as file:
        file.write(text.encode())


def append_line(path: str | os.PathLike[str], line: str) -> None:
    """Add a whole line to a file, or raise and leave the file as it was."""
    data = line.encode() + b"\n"
    # Without a buffer the line is one system call, so the lines of several processes don't mix.
    with open(path, "ab+", buffering=0) as file:
        if os.fstat(file.fileno()).st_size:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a run that was killed left half a line
                data = b"\n" + data
        written = file.write(data)
        if written < len(data):
            end = file.tell()
            if end == os.fstat(file.fileno()).st_size:  # otherwise another process has added a line since
                file.truncate(end - written)
            raise OSError(errno.ENOSPC, f"There was room for only {written} of {len(data)} bytes", os.fspath(path))
