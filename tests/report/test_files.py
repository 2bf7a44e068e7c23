import contextlib
import json
import os
import stat

import pytest
from support import TESTS, python

import gradguard as gg
from gradguard._cli.main import main
from gradguard._delivery.capture_format import write_capture

resource = pytest.importorskip("resource")

SAMPLE = TESTS / "samples" / "report-v1.json"
REPORT = gg.Report.from_json(SAMPLE.read_text())
WRITERS = {
    "save.json": REPORT.save,
    "cli.json": lambda path: main(["show", str(SAMPLE), "--json", str(path)]),
    "cli.html": lambda path: main(["show", str(SAMPLE), "--html", str(path)]),
    "x.gradguard": lambda path: write_capture(path, (1.0,), {}, REPORT),
}


@contextlib.contextmanager
def full_disk(room):
    """No file can grow past `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(params=["unnamed draft", "named draft"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "named draft":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    return tmp_path


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_leaves_what_was_there(folder, name, capsys):
    path = folder / name
    WRITERS[name](path)
    before = path.read_bytes()
    for target in (path, folder / f"new-{name}"):
        with pytest.raises((OSError, SystemExit), match="too large"), full_disk(200):
            WRITERS[name](target)
    assert path.read_bytes() == before and list(folder.iterdir()) == [path]


def test_links_and_modes_are_kept(folder):
    link, target = folder / "link.json", folder / ("x" * 250 + ".json")
    link.symlink_to(target.name)
    umask = os.umask(0o027)
    try:
        gg.Report().save(link)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    target.chmod(0o604)
    REPORT.save(link)
    assert link.is_symlink() and target.read_text() == REPORT.to_json()
    assert stat.S_IMODE(target.stat().st_mode) == 0o604


def test_an_error_names_the_users_file(folder):
    with pytest.raises(FileNotFoundError, match="report.json"):
        REPORT.save(folder / "missing" / "report.json")


def test_a_pipe_is_written_to(tmp_path):
    path = tmp_path / "pipe.json"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        REPORT.save(path)
        assert reader.read() == REPORT.to_json() and path.is_fifo()


def test_redirected_output_is_written_to(capfd):
    main(["show", str(SAMPLE), "--json", "/dev/stdout"])
    assert json.loads(capfd.readouterr().out) == REPORT.to_dict()


@pytest.mark.slow
def test_piped_output_is_written_to():
    run = python("-m", "gradguard", "show", SAMPLE, "--json", "/dev/stdout")
    assert run.stdout.endswith(REPORT.to_json()), run.stderr


def test_half_a_line_of_history_is_taken_back(tmp_path):
    path = tmp_path / "run.jsonl"
    sink = gg.sinks.jsonl(path)
    sink({"step": 0})
    before = path.read_bytes()
    with pytest.raises(OSError, match="room for only 20"), full_disk(len(before) + 20):
        sink({"step": 1})
    assert path.read_bytes() == before
    sink({"step": 2})
    assert [record["step"] for record in gg.sinks.read_jsonl(path)] == [0, 2]
