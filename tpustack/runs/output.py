"""A command's output on the client: unchanged for one host, in whole labelled lines for several."""

from tpustack.text import Write

_LONGEST_LINE = 1024 * 1024


class Output:
    def __init__(self, write: Write, label: int | None) -> None:
        self._write = write
        self._prefix = None if label is None else f"[{label}] ".encode()
        self._unfinished = {"out": b"", "err": b""}

    def write(self, data: bytes, stream: str = "out") -> None:
        if self._prefix is not None:
            *lines, rest = (self._unfinished[stream] + data).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            self._unfinished[stream] = rest
            data = b"".join(self._prefix + line + b"\n" for line in lines)
        self._write(data, stream)

    def finish(self) -> None:
        for stream, rest in self._unfinished.items():
            if rest:
                self.write(b"\n", stream)
