"""Files that are whole or absent, JSON files that carry a version, and the encoding that a file declares."""

import codecs
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(start: bytes) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), "utf-8-sig")


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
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
