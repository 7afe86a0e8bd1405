"""A TCP proxy with a home link's delay and bandwidth. It takes ADDRESS PORT SECONDS BITS_A_SECOND.

It prints its own port. For each line on its input, it then prints the bytes that it has carried up so far.
"""

import asyncio
import sys
import time

_PIECE_BYTES = 16384


class Direction:
    """All connections share it, as they share a real link."""

    def __init__(self, delay: float, bits_a_second: float) -> None:
        self.carried = 0
        self._delay, self._seconds_a_byte, self._free_at = delay, 8 / bits_a_second, 0.0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(4096)

        async def deliver() -> None:
            while True:
                due, data = await in_flight.get()
                if (left := due - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                if not data:
                    return writer.close()
                writer.write(data)
                await writer.drain()

        delivering = asyncio.create_task(deliver())
        while data := await reader.read(max(_PIECE_BYTES, int(min(0.002 / self._seconds_a_byte, 2**18)))):
            self.carried += len(data)
            self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._seconds_a_byte
            await in_flight.put((self._free_at + self._delay, data))
        await in_flight.put((self._free_at + self._delay, b""))
        await delivering


async def main(address: str, port: int, round_trip: float, bits_a_second: float) -> None:
    up, down = Direction(round_trip / 2, bits_a_second), Direction(round_trip / 2, bits_a_second)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(round_trip)  # TCP's handshake
        their_reader, their_writer = await asyncio.open_connection(address, port, limit=2**18)
        await asyncio.gather(
            up.carry(reader, their_writer), down.carry(their_reader, writer), return_exceptions=True
        )

    server = await asyncio.start_server(serve, address, 0, limit=2**18)
    print(server.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(up.carried, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4])))
