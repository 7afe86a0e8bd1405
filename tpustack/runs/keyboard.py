"""Passes this process's standard input, and its terminal, on to a command."""

import os
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tpustack import parallel
from tpustack.transport.session import Session

_CTRL_C = b"\x03"
_PIECES_IN_FLIGHT = 16


def terminal_size() -> list[int]:
    size = os.get_terminal_size(1)
    return [size.lines, size.columns]


def can_read() -> bool:
    """A background job that reads its terminal is suspended."""
    try:
        return not os.isatty(0) or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class Keyboard:
    def __init__(self, session: Session, *, raw: bool, give_up: Callable[[], None]) -> None:
        self._session = session
        self._raw = raw
        self._give_up = give_up
        self._credit = threading.Semaphore(_PIECES_IN_FLIGHT)
        session.on_fed = self._credit.release

    @contextmanager
    def attached(self) -> Iterator[None]:
        if not self._raw:
            parallel.start(self._forward)
            yield
            return
        saved = termios.tcgetattr(0)
        signal.signal(signal.SIGWINCH, lambda *_: parallel.start(self._resize))
        try:
            tty.setraw(0, termios.TCSADRAIN)
            parallel.start(self._forward)
            yield
        finally:
            with suppress(termios.error):  # the terminal may be gone
                termios.tcsetattr(0, termios.TCSADRAIN, saved)

    def _resize(self) -> None:
        self._session.send("resize", size=terminal_size())

    def _forward(self) -> None:
        interrupts: list[float] = []
        with suppress(OSError):
            while data := os.read(0, 65536):
                if self._raw:
                    # Ctrl-C belongs to the command, as pdb needs. Three in a row are for us.
                    interrupts += [time.monotonic()] * data.count(_CTRL_C)
                    if len(interrupts) >= 3 and interrupts[-1] - interrupts[-3] < 2:
                        self._give_up()
                        interrupts.clear()
                else:
                    self._credit.acquire()
                self._session.send("input", data)
        self._session.send("input", b"")
