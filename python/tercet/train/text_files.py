"""Streams users' files as text, whatever their size, byte order mark and line ends."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tercet.train import files, run_folder

JSONL_SUFFIXES = (".jsonl", ".ndjson")
MAX_LINE = 1 << 30  # characters; a line of JSONL is held in memory

_BLOCK_BYTES = 1 << 20
_NOT_BLANK = re.compile(r"\S")


class NotTextError(ValueError):
    """A file is binary, or in an encoding that it does not declare."""


def files_under(folder: Path, skip: set[str], report: Callable[[str], None]) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    visited = {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if run_folder.holds_run(Path(parent)):
            if Path(parent) != folder:
                report(f"left out: {parent} holds a training run")
                folders.clear()
                continue
            report(f"left out: the files of the training run in {parent}")
            names[:], folders[:] = (set(entries) - run_folder.ENTRIES for entries in (names, folders))
        candidates = sorted(name for name in folders if not name.startswith(".") and name not in skip)
        folders.clear()
        for name in candidates:
            if (target := Path(parent, name).resolve()) not in visited:  # links can form a cycle
                visited.add(target)
                folders.append(name)
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.is_file():
                yield path
            elif path.exists():
                report(f"left out: {path} is not a regular file")
            else:
                report(f"left out: {path} is a broken link")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise NotTextError(f"{path} cannot be unpacked: {error}") from error


def read_blocks(path: Path) -> Iterator[str]:
    """The text in pieces, with LF for every line end. It is read once, so it may be a pipe."""
    with _unpacked(path) as file:
        block = file.read(_BLOCK_BYTES)
        encoding = files.encoding_of(block)
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        size, seen, zeros, line = path.stat().st_size, 0, 0, 1

        def line_after(data: bytes) -> int:
            return line + newlines.decode(data.decode(encoding, errors="replace"), final=True).count("\n")

        while True:
            seen += len(block)
            zeros += block.count(0)
            # Exports can leave a stray zero in text; binary files and unmarked UTF-16 are full of them.
            if encoding == "utf-8-sig" and zeros > max(1, size // 1000, seen // 1000):
                where = f"zero bytes, from line {line_after(block[: block.index(0)])}"
                raise NotTextError(f"{path} is not plain text ({where}); unpack it, or save it as UTF-8")
            try:
                text = newlines.decode(decoder.decode(block, final=not block), final=not block)
            except UnicodeDecodeError as error:
                where = f"byte 0x{error.object[error.start]:02x} in line {line_after(error.object[: error.start])}"
                name = encoding.removesuffix("-sig").upper()
                raise NotTextError(f"{path} is not {name} ({where}); save it as UTF-8") from error
            line += text.count("\n")
            yield text
            if not block:
                return
            block = file.read(_BLOCK_BYTES)


def numbered_lines(path: Path, blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Only LF ends one: JSON strings may hold U+2028 and its like unescaped."""
    number, pending = 1, io.StringIO()
    for block in blocks:
        *ends, rest = block.split("\n")
        for end in ends:
            if (line := pending.getvalue() + end).strip():
                yield number, line
            number, pending = number + 1, io.StringIO()
        pending.write(rest)
        if pending.tell() > MAX_LINE:
            raise ValueError(f"{path}, line {number}: it is longer than the limit of {MAX_LINE:,} characters")
    if (line := pending.getvalue()).strip():
        yield number, line


def json_values(path: Path, expected: str) -> Iterator[tuple[int, Any]]:
    """Each value and its first line: one on each line, or, in a file whose first value is indented, over several."""
    lines = numbered_lines(path, read_blocks(path))
    for index, (number, line) in enumerate(lines):
        try:
            value = parse_line(line, expected)
        except ValueError as error:
            if index or not line.rstrip().endswith(("[", "{", ",")):
                raise ValueError(f"{path}, line {number}: {error}") from error
            yield from _indented_values(path, itertools.chain([(number, line)], lines))
            return
        yield number, value


def _indented_values(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    whole, last = io.StringIO(), 1
    for number, line in lines:
        whole.write("\n" * (number - last) + line)
        last = number
        if whole.tell() > MAX_LINE:
            raise ValueError(f"{path} is indented JSON of more than {MAX_LINE:,} characters; put a value on each line")
    text, decoder = whole.getvalue(), json.JSONDecoder(strict=False)
    number, counted, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        number, counted = number + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: {error.msg} (column {error.colno})") from error
        except RecursionError as error:
            raise ValueError(f"{path}, line {number}: the JSON is nested too deeply") from error
        yield number, value


def parse_line(line: str, expected: str) -> Any:
    try:
        # Files joined with `cat` keep their byte order marks.
        return json.loads(line.removeprefix("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} (column {error.colno}); {expected}") from error
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
