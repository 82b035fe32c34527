"""Reads users' text: a text file, a JSONL file, or a folder of them."""

import itertools
import json
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

from tercet.train import text_files
from tercet.train.text_files import JSONL_SUFFIXES, NotTextError

Document = str | Iterator[str]  # a text file comes in pieces, since it may not fit in memory

_TEXT_SUFFIXES = (*JSONL_SUFFIXES, ".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".json")
# Other people's packages, tests full of odd files, and character tables.
_NOT_STANDARD_SOURCE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def read_documents(path: Path, report: Callable[[str], None]) -> Iterator[Document]:
    """Each text file and each JSONL record that is under `path` now. Each file that is left out is reported."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return _read_file(path, jsonl=path.suffix.lower() in (*JSONL_SUFFIXES, ".json"))
    return _read_files(list(text_files.files_under(path, {"__pycache__"}, report)), report)


def standard_library_documents() -> Iterator[str]:
    for file in text_files.files_under(Path(sysconfig.get_path("stdlib")), _NOT_STANDARD_SOURCE, lambda _: None):
        if file.suffix == ".py":
            yield file.read_text(encoding="utf-8", errors="replace")


def _read_files(paths: list[Path], report: Callable[[str], None]) -> Iterator[Document]:
    for path in paths:
        try:
            if not _is_meant_as_text(path):
                for _ in text_files.read_blocks(path):  # so that no part of a binary file is trained on
                    pass
        except NotTextError as error:
            report(f"left out: {error}")
        else:
            yield from _read_file(path, jsonl=path.suffix.lower() in JSONL_SUFFIXES)


def _is_meant_as_text(path: Path) -> bool:
    if path.suffix.lower() in _TEXT_SUFFIXES:
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return _begins_with_record(file.read(1 << 20))


def _read_file(path: Path, jsonl: bool) -> Iterator[Document]:
    rest = text_files.read_blocks(path)
    start = [next(rest)]
    if start[0].lstrip().startswith(("{", "\ufeff{")):  # whether this is a record shows only at the line's end
        while "\n" not in start[-1].lstrip() and sum(map(len, start)) <= text_files.MAX_LINE:
            if (block := next(rest, None)) is None:
                break
            start.append(block)
    blocks = itertools.chain(start, rest)
    if not jsonl and not _begins_with_record("".join(start)):
        yield blocks
        return
    for number, line in text_files.numbered_lines(path, blocks):
        try:
            yield text_files.with_plain_newlines(_text_of(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error


def _begins_with_record(text: str) -> bool:
    try:
        _text_of(text.lstrip().partition("\n")[0])
    except ValueError:
        return False
    return True


def _text_of(line: str) -> str:
    expected = 'each line must be one JSON object, like {"text": "..."}'
    if not isinstance(record := text_files.parse_line(line, expected), dict):
        raise ValueError(expected)
    keys = ["text"] if "text" in record else [key for key in record if key.strip().lower() == "text"]
    if len(keys) != 1:
        hint = "; for conversations, use `tercet finetune`" if "messages" in record else ""
        raise ValueError(f'expected one "text" field, but the fields are {json.dumps(list(record)[:10])}{hint}')
    text = record[keys[0]]
    if not isinstance(text, str):
        raise ValueError(f'"{keys[0]}" must be a string, not {json.dumps(text)[:40]}')
    return text
