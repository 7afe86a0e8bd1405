"""A RayJob's local working directory, as an archive that fits a ConfigMap."""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

LARGEST_BYTES = 800_000  # a ConfigMap holds 1 MiB, and the entry point goes in too


def pack(folder: Path) -> bytes:
    """The same files always give the same bytes, or every `up` would run the job again."""
    if not os.path.isdir(folder):
        raise ValueError(f"There is no folder {str(folder)!r}. Give one relative to Pulumi.yaml.")
    packed, size = io.BytesIO(), 0
    # Not compressed, because one zlib's output is not another's. Ray drops the one top folder.
    with zipfile.ZipFile(packed, "w") as archive:
        for file in _files(folder):
            name = f"code/{file.relative_to(folder)}"
            if (size := size + file.stat().st_size + 2 * len(name) + 100) > LARGEST_BYTES:
                raise ValueError(
                    f"{folder} holds over {LARGEST_BYTES} bytes. Put it in the image or in a .zip file in a "
                    "bucket, or use `tpustack submit`."
                )
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes())
    return packed.getvalue()


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        found = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(Path.is_file, found)
