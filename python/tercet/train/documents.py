"""Reads users' text: a text file, a JSONL file, or a folder of them."""

import codecs
import json
import os
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

from tercet.train import run_folder

MAX_BYTES = 1 << 30  # the text is held in memory

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_TEXT_SUFFIXES = (*_JSONL_SUFFIXES, ".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".json")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Other people's packages, tests full of odd files, and character tables.
_NOT_STANDARD_SOURCE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


class NotTextError(ValueError):
    """A file is binary, or in an encoding that it does not declare."""


def read_documents(path: Path, report: Callable[[str], None]) -> Iterator[str]:
    """Yields each text file and each JSONL record under `path`, and reports each file that it leaves out."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        yield from _read_file(path, jsonl=path.suffix.lower() in (*_JSONL_SUFFIXES, ".json"))
        return
    files = list(_files_under(path, {"__pycache__"}, report))
    _check_size(path, sum(file.stat().st_size for file in files))
    for file in files:
        try:
            yield from _read_file(file, jsonl=file.suffix.lower() in _JSONL_SUFFIXES)
        except NotTextError as error:
            if _is_meant_as_text(file):
                raise
            report(f"left out: {error}")


def standard_library_documents() -> Iterator[str]:
    for file in _files_under(Path(sysconfig.get_path("stdlib")), _NOT_STANDARD_SOURCE, report=lambda _: None):
        if file.suffix == ".py":
            yield file.read_text(encoding="utf-8", errors="replace")


def _files_under(folder: Path, skip: set[str], report: Callable[[str], None]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    visited = {folder.resolve()}
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if run_folder.holds_run(Path(parent)):
            if Path(parent) != folder:
                report(f"left out: {parent} holds a training run")
                folders.clear()
                continue
            report(f"left out: the files of the training run in {parent}")
            files[:] = set(files) - set(run_folder.FILES)
        candidates = sorted(name for name in folders if not name.startswith(".") and name not in skip)
        folders.clear()
        for name in candidates:
            if (target := Path(parent, name).resolve()) not in visited:  # links can form a cycle
                visited.add(target)
                folders.append(name)
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            if path.is_file():
                yield path
            elif path.exists():
                report(f"left out: {path} is not a regular file")
            else:
                report(f"left out: {path} is a broken link")


def _is_meant_as_text(path: Path) -> bool:
    if path.suffix.lower() in _TEXT_SUFFIXES:
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return _is_record(file.read(1 << 20).lstrip().partition("\n")[0])


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MAX_BYTES >> 20:,} MiB; train on a part of it")


def _read_file(path: Path, jsonl: bool) -> Iterator[str]:
    _check_size(path, path.stat().st_size)
    data = bytearray()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            data += block
            _check_size(path, len(data))  # a pipe has no size to check beforehand
    text = _with_plain_newlines(_decode(path, data))
    if not jsonl and not _is_record(text.lstrip().partition("\n")[0]):
        yield text
        return
    # Not splitlines(): JSON strings may hold U+2028 and its like unescaped.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield _with_plain_newlines(_text_of(line))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from error


def _decode(path: Path, data: bytearray) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    # Exports can leave a stray zero in text; binary files and unmarked UTF-16 are full of them.
    if encoding == "utf-8" and data.count(0) > max(1, len(data) // 1000):
        line = _line_at(data, data.index(0), encoding)
        raise NotTextError(f"{path} is not plain text (zero bytes, from line {line}); unpack it, or save it as UTF-8")
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _line_at(data, error.start, encoding)
        raise NotTextError(
            f"{path} is not {encoding.upper()} (byte 0x{data[error.start]:02x} in line {line}); save it as UTF-8"
        ) from error


def _line_at(data: bytearray, offset: int, encoding: str) -> int:
    return _with_plain_newlines(data[:offset].decode(encoding, errors="replace")).count("\n") + 1


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_record(line: str) -> bool:
    try:
        _text_of(line)
    except ValueError:
        return False
    return True


def _text_of(line: str) -> str:
    expected = 'each line must be one JSON object, like {"text": "..."}'
    try:
        # Files joined with `cat` keep their byte order marks.
        record = json.loads(line.removeprefix("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} (column {error.colno}); {expected}") from error
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error
    if not isinstance(record, dict):
        raise ValueError(expected)
    keys = ["text"] if "text" in record else [key for key in record if key.strip().lower() == "text"]
    if len(keys) != 1:
        raise ValueError(f'expected one "text" field, but the fields are {json.dumps(list(record)[:10])}')
    text = record[keys[0]]
    if not isinstance(text, str):
        raise ValueError(f'"{keys[0]}" must be a string, not {json.dumps(text)[:40]}')
    return text
