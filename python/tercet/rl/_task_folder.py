"""Reads task folders."""

import codecs
import contextlib
import difflib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tercet.rl import _task_fields as fields
from tercet.rl._task import File, Machine, Task

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_FILES = 100_000
MAX_BYTES = 2**28

_SETTINGS, _CASES = "task.toml", "cases.jsonl"
_IGNORED_IN_CASES = ("id", "source", "metadata")
_PARTS = (_SETTINGS, _CASES, "instruction.md", "setup.sh", "check.sh", "solution.sh", "files", "tests")


def load_tasks(path: str | os.PathLike[str]) -> list[Task]:
    """The tasks in a task's folder, or in all task folders below `path`, in name order."""
    root = Path(path)
    if root.is_file() and root.name.lower() == _SETTINGS:
        root = root.parent
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    tasks = [task for folder, parts in _task_folders(root, set()) for task in _read(folder, parts, root)]
    if not tasks:
        raise ValueError(f"{root} holds no task: a task is a folder with a {_SETTINGS}")
    return tasks


def _task_folders(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, dict[str, Path]]]:
    if folder.resolve() in seen:  # a link that leads back
        return
    seen.add(folder.resolve())
    entries = sorted(folder.iterdir())
    parts: dict[str, Path] = {}
    for entry in entries:
        name = entry.name.lower()
        if name in _PARTS and parts.setdefault(name, entry) != entry:
            raise ValueError(f"{folder} holds both {parts[name].name} and {entry.name}")
    if _SETTINGS in parts:
        for entry in entries:
            if hint := _hint(entry, parts):
                print(f"tercet: {entry} is not read: {hint}", file=sys.stderr)
        yield folder, parts
    elif stray := parts.keys() & {"check.sh", _CASES}:
        raise ValueError(f"{folder} has a {min(stray)} but no {_SETTINGS}")
    else:
        if "instruction.md" in parts or any(entry.name.lower().startswith(_SETTINGS) for entry in entries):
            print(f"tercet: {folder} is not read as a task: it has no {_SETTINGS}", file=sys.stderr)
        for entry in entries:
            if entry.is_dir() and not entry.name.startswith("."):
                yield from _task_folders(entry, seen)


def _hint(entry: Path, parts: dict[str, Path]) -> str | None:
    """For what is no part of a task, but seems meant as one."""
    name = entry.name.lower()
    if name in parts:
        return None
    if name == "dockerfile":
        return f"build it, and name the result as `image` in {_SETTINGS}"
    if (entry / _SETTINGS).exists():
        return "a task cannot hold another"
    close = difflib.get_close_matches(name, [part for part in _PARTS if part not in parts], n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else None


def _read(folder: Path, parts: dict[str, Path], root: Path) -> Iterator[Task]:
    with _reading(parts[_SETTINGS]):
        given = tomllib.loads(_text_of(parts[_SETTINGS]))
        fields.check_version(given)
        settings = fields.read_fields(given, fields.SETTINGS)
    del settings["version"]
    machine = {name: settings.pop(name) for name in fields.MACHINE if name in settings}
    settings |= {
        "machine": Machine(
            **machine, files=_files(parts.get("files")), setup=_script(parts.get("setup.sh"), may_be_empty=True)
        ),
        "tests": _files(parts.get("tests")),
        "check": _script(parts.get("check.sh")),
        "solution": _script(parts.get("solution.sh")),
    }
    if "instruction.md" in parts:
        with _reading(parts["instruction.md"]):
            if "instruction" in settings:
                raise ValueError(f"{_SETTINGS} has an instruction too; keep one")
            settings |= fields.read_fields({"instruction": _text_of(parts["instruction.md"])}, fields.CASE)

    name = folder.resolve().name if folder == root else folder.relative_to(root).as_posix()
    if _CASES not in parts:
        with _reading(folder):
            yield _task(name, settings)
        return
    with _reading(parts[_CASES]):
        # Not splitlines(): JSON strings may hold U+2028 and its like unescaped.
        lines = [(number, line) for number, line in enumerate(_text_of(parts[_CASES]).split("\n"), 1) if line.strip()]
        if not lines:
            raise ValueError("it holds no case")
    for number, line in lines:
        with _reading(f"{parts[_CASES]}, line {number}"):
            yield _task(f"{name}:{number}", settings | _case(line))


def _case(line: str) -> dict[str, Any]:
    try:
        case = json.loads(line.removeprefix("\ufeff"))  # joined files keep their marks
    except json.JSONDecodeError as error:
        raise ValueError(f"each line must be one JSON object ({error.msg}, column {error.colno})") from None
    if not isinstance(case, dict):
        raise ValueError("each line must be one JSON object")
    own = {name: value for name, value in case.items() if fields.plain_name(name) not in _IGNORED_IN_CASES}
    return fields.read_fields(own, fields.CASE)


def _task(name: str, settings: dict[str, Any]) -> Task:
    if "instruction" not in settings:
        raise ValueError("it has no instruction: give `instruction`, or write instruction.md")
    task = Task(name=name, **settings)
    if task.check is None and task.answer is None:
        raise ValueError("nothing judges it: write check.sh, or give `answer`")
    if task.check is None and (task.tests or task.judge_paths is not None):
        raise ValueError("tests/ and `judge_paths` are for check.sh, which is missing")
    if task.machine.read_only and task.judge_paths:
        raise ValueError("a task that is `read_only` changes no `judge_paths`")
    return task


@contextlib.contextmanager
def _reading(place: object) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ValueError(f"{place}: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _text_of(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it must be a file of at most {MAX_BYTES >> 20} MiB")
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds zero bytes; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _script(path: Path | None, *, may_be_empty: bool = False) -> str | None:
    if path is None:
        return None
    with _reading(path):
        text = _text_of(path)
        if may_be_empty and not text.strip():
            return None
        if text.startswith("#!") and not re.search(r"sh\b", first_line := text.partition("\n")[0]):
            raise ValueError(f"the task's shell runs it, whatever {first_line[:80]} says; have it call the program")
        try:
            return fields.script(text)
        except ValueError as error:
            raise ValueError(f"it must be {error}") from None


def _files(folder: Path | None) -> tuple[File, ...]:
    """Byte for byte, hidden files too."""
    if folder is None:
        return ()
    if not folder.is_dir():
        raise ValueError(f"{folder} must be a folder")
    files, size, waiting = list[File](), 0, [folder]
    while waiting:
        for path in waiting.pop().iterdir():
            name = path.relative_to(folder).as_posix()
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                raise ValueError(f"{path} is a link or a special file; make it in setup.sh")
            if not name.isprintable():
                raise ValueError(f"the name {str(path)!r} is not printable UTF-8; make it in setup.sh")
            size += path.stat().st_size if path.is_file() else 0
            if size > MAX_BYTES or len(files) >= MAX_FILES:
                raise ValueError(
                    f"{folder} holds over {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB; put them in the image"
                )
            if path.is_file():
                files.append(File(name, path.read_bytes(), 0o755 if path.stat().st_mode & 0o100 else 0o644))
            elif any(path.iterdir()):
                waiting.append(path)
            else:
                files.append(File(name, None))
    return tuple(sorted(files))
