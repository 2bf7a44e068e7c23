"""A script under `gradguard run` lives in the world that `python` would give it."""

import json

import pytest
from support import python, script

pytestmark = pytest.mark.slow

LOOKS_AROUND = """
    import atexit, multiprocessing, pickle, sys, threading
    from concurrent.futures import ThreadPoolExecutor

    class Point:
        pass

    def look(when):
        print(when, sys.argv, type(pickle.loads(pickle.dumps(Point()))), sys.modules["__main__"].Point is Point)

    def after_the_last_line():
        threading.main_thread().join()
        look("in a thread")

    if __name__ == "__main__":
        print(sys.path, sorted(globals()), __file__, __package__, __spec__ and __spec__.name, __cached__)
        print(type(__loader__), type(__builtins__), sys.excepthook is sys.__excepthook__, "jax" in sys.modules)
        look("at first")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(type, [Point()]))
        left_open = ThreadPoolExecutor()
        left_open.submit(look, "in a pool").result()
        atexit.register(look, "at exit")
        threading.Thread(target=after_the_last_line).start()
        sys.excepthook = lambda kind, error, traceback: print("hook", kind, traceback.tb_frame.f_code.co_name)
        1 / 0
"""


@pytest.mark.parametrize("target", [["app/train.py"], ["-m", "app.train"]], ids=["script", "module"])
def test_the_environment_is_pythons(tmp_path, target):
    (tmp_path / "app").mkdir()
    script(tmp_path / "app", LOOKS_AROUND, "train.py")
    command = [*target, "--json", "-m", "--", "last"]
    ours, theirs = python("-m", "gradguard", "run", *command, cwd=tmp_path), python(*command, cwd=tmp_path)
    assert "at exit" in theirs.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)


def test_a_folder_runs_its_main(tmp_path):
    script(tmp_path, "import sys; print(sys.argv, sys.path, __file__, __name__)", "__main__.py")
    assert python("-m", "gradguard", "run", tmp_path).stdout == python(tmp_path).stdout != ""


def test_a_fault_after_the_last_line_counts(tmp_path):
    code = """
        import atexit, threading, jax

        def train():
            threading.main_thread().join()
            jax.grad(lambda x: jax.numpy.sqrt(x))(0.0)

        atexit.register(print, "at exit")
        threading.Thread(target=train).start()
    """
    run = python("-m", "gradguard", "run", "--json", tmp_path / "r.json", script(tmp_path, code))
    assert (run.returncode, run.stdout) == (1, "at exit\n"), run.stderr
    assert len(json.loads((tmp_path / "r.json").read_text())["findings"]) == 1
