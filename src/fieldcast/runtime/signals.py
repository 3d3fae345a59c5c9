"""Deferral of SIGINT and SIGTERM until the training state is consistent and can be saved."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class DeferredSignalHandler:
    """A context manager that records signals and dispatches them on exit. A second SIGINT is not deferred.

    Python handles signals only on the main thread, so it has no effect on other threads.
    """

    def __init__(self, enabled: bool) -> None:
        self.is_enabled = enabled and threading.current_thread() is threading.main_thread()
        self.pending_signal = 0  # 0 if no signal is pending
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for signal_number in (signal.SIGINT, signal.SIGTERM) if self.is_enabled else ():
            # None denotes a handler installed outside Python, which could not be restored.
            if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if self.pending_signal and exception_type is None:
            self.dispatch_signal(self.pending_signal)

    def dispatch_signal(self, signal_number: int) -> None:
        """Call the previous handler of `signal_number`, or raise `SystemExit` if there was none."""
        self.pending_signal = 0
        if not callable(handler := self._previous_handlers.get(signal_number)):
            raise SystemExit(128 + signal_number)
        handler(signal_number, None)

    def _record_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number == self.pending_signal == signal.SIGINT:
            self.dispatch_signal(signal_number)
        else:
            self.pending_signal = signal_number
