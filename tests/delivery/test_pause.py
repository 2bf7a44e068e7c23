"""A background replay gets a loop's devices only while the loop's thread waits, and keeps it waiting."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradguard._delivery.deadline import Deadline, until
from gradguard._delivery.pause import devices_of_paused, pause

LOOP = threading.current_thread()


def borrow(has_begun, go_on=lambda deadline: False):
    """Returns whether it got the devices. It keeps them for as long as it is to `go_on`."""
    with until(deadline := Deadline(math.inf)), devices_of_paused(LOOP) as is_lent:
        has_begun.set()
        while go_on(deadline):
            threading.Event().wait(0.01)
        return is_lent


def test_a_running_loop_keeps_its_devices():
    with pause():
        pass
    assert not borrow(threading.Event())


def test_a_pause_lasts_until_the_replay_has_ended():
    has_begun, turns = threading.Event(), list(range(10))
    with ThreadPoolExecutor() as pool:
        with pause():
            first = pool.submit(borrow, has_begun, lambda deadline: turns.pop())
            has_begun.wait()
        assert not turns and first.result()


def test_ctrl_c_ends_the_replay():
    has_begun = threading.Event()
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt), pause():
        first = pool.submit(borrow, has_begun, lambda deadline: not deadline.must_stop_now())
        has_begun.wait()
        assert not borrow(threading.Event())  # one replay at a time
        raise KeyboardInterrupt
    assert first.result()
