"""Holds an idle session open for one later command: `python THIS SECONDS LISTENER DESCRIPTOR...`."""

import os
import select
import socket
import sys


def main(seconds: int, listening: int, *descriptors: int) -> None:
    listener = socket.socket(fileno=listening)
    waiting = select.poll()
    waiting.register(listening, select.POLLIN)
    for descriptor in descriptors:
        waiting.register(descriptor, 0)  # a hang-up is reported all the same
    events = waiting.poll(seconds * 1000)
    os.unlink(listener.getsockname())
    if events == [(listening, select.POLLIN)]:
        socket.send_fds(listener.accept()[0], [b"."], descriptors)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
