"""Reads users' text: a text file, a JSONL file, or a folder of them."""

import itertools
import json
import re
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

from tercet.train import text_files
from tercet.train.text_files import JSONL_SUFFIXES, NotTextError, suffix_of

Document = str | Iterator[str]  # a text file comes in pieces, since it may not fit in memory

_TEXT_SUFFIXES = (*JSONL_SUFFIXES, ".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".json")
_EXPECTED = 'each line must be one JSON object, like {"text": "..."}'
_MOST_PEEKED = 1 << 22
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*(?=\{)")
# Other people's packages, tests full of odd files, and character tables.
_NOT_STANDARD_SOURCE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def read_documents(path: Path, report: Callable[[str], None]) -> Iterator[Document]:
    """Each text file and each JSONL record that is under `path` now. Each file that is left out is reported."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return _read_file(path, jsonl=suffix_of(path) in (*JSONL_SUFFIXES, ".json"))
    return _read_files(list(text_files.files_under(path, {"__pycache__"}, report)), report)


def standard_library_documents() -> Iterator[str]:
    for file in text_files.files_under(Path(sysconfig.get_path("stdlib")), _NOT_STANDARD_SOURCE, lambda _: None):
        if file.suffix == ".py":
            yield file.read_text(encoding="utf-8", errors="replace")


def _read_files(paths: list[Path], report: Callable[[str], None]) -> Iterator[Document]:
    as_text = []
    for path in paths:
        try:
            if not _is_meant_as_text(path):
                for _ in text_files.read_blocks(path):  # so that no part of a binary file is trained on
                    pass
        except NotTextError as error:
            report(f"left out: {error}")
        else:
            for document in _read_file(path, jsonl=suffix_of(path) in JSONL_SUFFIXES):
                if suffix_of(path) == ".json" and not isinstance(document, str):
                    as_text.append(path)
                yield document
    if as_text:
        report(f'read as plain text: {len(as_text):,} JSON files without "text" records; the first is {as_text[0]}')


def _is_meant_as_text(path: Path) -> bool:
    if suffix_of(path) in _TEXT_SUFFIXES:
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
    if suffix_of(path) == ".json" and path.is_file() and _begins_with_list_of_records(path):
        yield from _read_list(path)
        return
    if not jsonl and not _begins_with_record("".join(start)):
        yield blocks
        return
    for number, line in text_files.numbered_lines(path, blocks):
        try:
            yield _text_of(text_files.parse_line(line, _EXPECTED))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error


def _begins_with_record(text: str) -> bool:
    try:
        _text_of(text_files.parse_line(text.lstrip().partition("\n")[0], _EXPECTED))
    except ValueError:
        return False
    return True


def _begins_with_list_of_records(path: Path) -> bool:
    start = ""
    for block in text_files.read_blocks(path):
        if len(start := start + block) > _MOST_PEEKED:
            break
    try:
        found = _LIST_OF_OBJECTS.match(start)
        return (
            found is not None and _text_of(json.JSONDecoder(strict=False).raw_decode(start, found.end())[0]) is not None
        )
    except (ValueError, RecursionError):
        return False


def _read_list(path: Path) -> Iterator[str]:
    for number, records in text_files.json_values(path, _EXPECTED):
        for item, record in enumerate(records if isinstance(records, list) else [records], start=1):
            try:
                yield _text_of(record)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}, item {item}: {error}") from error


def _text_of(record: object) -> str:
    if not isinstance(record, dict):
        raise ValueError(_EXPECTED)
    keys = ["text"] if "text" in record else [key for key in record if key.strip().lower() == "text"]
    if len(keys) != 1:
        hint = "; for conversations, use `tercet finetune`" if "messages" in record else ""
        raise ValueError(f'expected one "text" field, but the fields are {json.dumps(list(record)[:10])}{hint}')
    text = record[keys[0]]
    if not isinstance(text, str):
        raise ValueError(f'"{keys[0]}" must be a string, not {json.dumps(text)[:40]}')
    return text_files.with_plain_newlines(text)
