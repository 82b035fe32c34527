"""Files that survive a crash, JSON files that carry a version, and the encoding that a file declares."""

import codecs
import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(start: bytes) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8-sig")


@contextlib.contextmanager
def synced(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def mapped_array(path: Path, dtype: str, length: int) -> NDArray[Any]:
    """Its pages are read when they are used."""
    if (size := path.stat().st_size) != (expected := length * np.dtype(dtype).itemsize):
        raise ValueError(f"{path} is damaged: it has {size:,} bytes, not {expected:,}")
    return np.asarray(np.memmap(path, dtype, "r")) if length else np.empty(0, dtype)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with synced(partial) as file:
            file.write(text.encode())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_versioned(path: Path, version: int, fields: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps({"version": version, **fields}, indent=2) + "\n")


def read_versioned(path: Path, version: int, *required: str) -> dict[str, Any]:
    """The fields beside the version."""
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(fields, dict) or type(found := fields.pop("version", None)) is not int:
        raise ValueError(f"{path} is not a file of Tercet's: it has no version")
    if found > version:
        raise ValueError(f"{path} is version {found}, and this release reads version {version}; upgrade Tercet")
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return fields
