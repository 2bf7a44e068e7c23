"""`Channel`: the way from one checked function's faults to the user.

A fault of eager code is explained and acted on at once. In a compiled program the callback logs a line and queues the
fault, and a background thread explains it. If that ends in an error, the first of these raises it:

- `gg.wait()` on the thread that ran the step, or the same function's next call from Python;
- a later failing step of the same function, which stops a loop over a compiled step (see `stopping`);
- the end of the process. The end of a notebook cell shows the report instead.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, cast

from .._jax.placement import Placement
from .._jax.tracing import is_staging
from .._source import frames
from . import notebook
from .catcher import catcher_of, catcher_on
from .fault_queue import FaultQueue, OnFault as OnFault, close_queues, open_queues
from .faults import Fault, KeepBack, Receive
from .pause import pause
from .stopping import fail_if_ended_early, fail_if_overdue, must_fail_now
from .waiting import (
    prepare_for_faults,
    wait_for_devices,
)
from .worker import in_background, is_foreign

MAX_QUEUES = 256  # beyond this, the oldest queues that have nothing left to deliver are closed


def check_policy(on_fault: Any) -> None:
    allowed = ("raise", "warn", "status")
    if not callable(on_fault) and not (isinstance(on_fault, str) and on_fault in allowed):
        raise ValueError(f"on_fault must be {', '.join(map(repr, allowed))} or a function, but got {on_fault!r}.")


class Channel:
    """Where the faults of one checked function go. It has a `FaultQueue` for each thread on which that has failed.

    Attributes:
        policy: The function's `on_fault`.
        origin: Equal for the channels that one line of code makes for one function. See `channel`.
    """

    def __init__(self, policy: OnFault, origin: Hashable = None) -> None:
        self.policy: OnFault = policy
        self.origin = origin

    def deliver(self, fault: Fault) -> None:
        """Explain a fault on the current thread, and then raise, warn or call the user's handler."""
        thread = threading.current_thread()
        try:
            self._queue_of(thread).handle(fault)
        except BaseException:
            close_queues([(self, thread)])
            raise
        self.raise_pending()

    def queue(self, fault: Fault, thread: threading.Thread) -> None:
        """Leave a fault to the background thread. Its error is for `thread` to raise."""
        self._queue_of(thread).enqueue(fault)

    def raise_pending(self) -> None:
        """Raise the error of an earlier compiled step of this function, if this thread has run one that failed."""
        key = (self, threading.current_thread())
        if (queue := open_queues.get(key)) is None or queue.spans_processes or in_background():
            return
        # Under another policy this thread goes on at once, and so has no devices to lend.
        with pause() if self.policy == "raise" else contextlib.nullcontext():
            if queue.cleared_caches_at is not None:  # steps that are still running must be counted in this queue too
                wait_for_devices()
            if self.policy == "raise":
                queue.wait_for_error()
        if queue.errors:
            raise close_queues([key])[0]

    def was_healthy(self) -> None:
        """Note a healthy eager call. Earlier faults are forgotten, so that one which comes back is reported again."""
        key = (self, threading.current_thread())
        if (queue := open_queues.get(key)) is not None and queue.is_settled:
            close_queues([key])

    def receiver(
        self, make_fault: Callable[[Callable[[], Any]], Fault], placement: Placement, keep_back: KeepBack | None = None
    ) -> Receive:
        """The function that a tripwire calls on the host, to send a fault into this channel.

        Args:
            make_fault: Makes the `Fault`, from a function that returns the data which was sent.
            placement: Where the tripwire is.
            keep_back: Sees each fault first, and may drop or replace it.
        """
        compiling_thread = threading.current_thread()
        compiled_in = getattr(catcher_on(compiling_thread), "owner", None)
        if placement.compiled:
            prepare_for_faults(placement)

        def receive(data: Callable[[], Any], repeats: int) -> None:
            fault, thread = make_fault(data), threading.current_thread()
            fault.repeats = repeats
            if keep_back and (fault := keep_back(fault)) is None:
                return
            catcher = catcher_on(thread)
            if placement.compiled and is_foreign(thread):
                # XLA doesn't say which thread started a program, so take the one that compiled it. A program on a
                # single CPU keeps that thread waiting, so any catcher there is around this very call. On other devices
                # the fault may be an earlier step's, so only a catcher of the function that it was compiled in will do.
                thread, catcher = compiling_thread, catcher_of(compiled_in)
                if catcher is None and placement.devices == 1 and placement.platform == "cpu":
                    catcher = catcher_on(thread)
            fault.thread = thread
            if catcher is not None and catcher.catch(self, fault):
                fail_if_ended_early(self.policy, fault, placement)
            elif placement.compiled:
                self._queue_or_stop(fault, thread, placement)
            else:
                self.deliver(fault)

        return receive

    def _queue_or_stop(self, fault: Fault, thread: threading.Thread, placement: Placement) -> None:
        """In a callback: queue a fault, or raise if it is time to stop the loop that keeps failing."""
        queue = self._queue_of(thread)
        queue.spans_processes |= placement.spans_processes
        if not in_background() and must_fail_now(queue, fault, placement):
            queue.count_last_step()
            error = close_queues([(self, thread)])[0]
            notebook.note_raised_in_callback(error)
            raise error
        fail_if_overdue(queue, placement)
        queue.enqueue(fault)
        fail_if_ended_early(self.policy, fault, placement)

    def _queue_of(self, thread: threading.Thread) -> FaultQueue:
        if (queue := open_queues.get((self, thread))) is not None:
            return queue
        close_queues(key for key, old in list(open_queues.items())[:-MAX_QUEUES] if old.is_settled)
        return open_queues.setdefault((self, thread), FaultQueue(self.policy))


def channel(key: Hashable, policy: OnFault) -> Channel:
    """The channel for a new wrapper, such as `gg.checked(fun)`, of the function that `key` identifies.

    A loop may wrap its loss anew at each step, and a jitted step does so whenever it is traced. So the channel that the
    same line made earlier is used again in two cases:

    - It has nothing to raise. A fault that lasts then gets one report, and not one at each step.
    - The step is being traced again only so that it raises that channel's error. See `stopping`.
    """
    handler: Hashable = policy
    if callable(policy):  # `reports.append` is a new object each time that it is looked up
        handler = id(getattr(policy, "__self__", policy)), getattr(policy, "__name__", None)
    origin = frames.calling_line(), key, handler
    for (earlier, thread), queue in list(open_queues.items()):
        if isinstance(earlier, Channel) and earlier.origin == origin and thread is threading.current_thread():
            has_nothing_to_raise = policy != "raise" and queue.is_settled
            if has_nothing_to_raise or (queue.cleared_caches_at is not None and is_staging()):
                return earlier
    return Channel(cast(OnFault, policy), origin)
