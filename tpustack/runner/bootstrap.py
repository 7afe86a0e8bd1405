# The text of `python3 -c`. It reads the runner from standard input, and keeps it for its bytecode.
import os
import sys


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    return data


folder, packed = os.path.expanduser("~/.cache/tpustack/runner-" + sys.argv[1]), read(int(read(8)))
if not os.path.isdir(folder):
    import json
    import shutil
    import zlib

    new = f"{folder}.{os.getpid()}"
    os.makedirs(new + "/tpustack_runner")
    for name, source in json.loads(zlib.decompress(packed)).items():
        with open(f"{new}/tpustack_runner/{name}", "w") as file:
            file.write(source)
    try:
        os.rename(new, folder)
    except OSError:  # another session was quicker
        shutil.rmtree(new)
sys.path.insert(0, folder)
__import__("tpustack_runner.start").start.main()
