"""What task.toml and cases.jsonl may say."""

import difflib
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

VERSION = 1
MAX_SCRIPT_BYTES = 100_000  # scripts travel as one argument, for which Linux allows 128 KiB

Reader = Callable[[Any], Any]


def read_fields(given: Mapping[str, Any], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """Names are taken in any letter case, and with - for _. A null is an absent field."""
    fields: dict[str, Any] = {}
    for spelling, value in given.items():
        name = plain_name(spelling)
        if name not in readers:
            close = difflib.get_close_matches(name, readers, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the names are {', '.join(readers)}"
            raise ValueError(f"{spelling!r} is unknown; {hint}")
        if name in fields:
            raise ValueError(f"{name!r} is given twice")
        if value is not None:
            try:
                fields[name] = readers[name](value)
            except ValueError as error:
                raise ValueError(f"{name!r} must be {error}, not {value!r:.80}") from None
    return fields


def plain_name(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_")


def check_version(settings: Mapping[str, Any]) -> None:
    """Comes first, since a newer format's other settings may be unknown."""
    version = next((value for name, value in settings.items() if plain_name(name) == "version"), None)
    if version is None:
        raise ValueError(f"it must begin with `version = {VERSION}`")
    if type(version) is not int or version < 1:
        raise ValueError(f"'version' must be a whole number such as {VERSION}, not {version!r:.80}")
    if version > VERSION:
        raise ValueError(f"its format is version {version}, and this release reads version {VERSION}; upgrade Tercet")


def script(value: Any) -> str:
    if len(_text(value).encode()) > MAX_SCRIPT_BYTES:
        raise ValueError(f"at most {MAX_SCRIPT_BYTES:,} bytes long")
    return _text(value)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text that is not empty")
    if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in value):
        raise ValueError("text without NUL or half a surrogate pair")
    return value.replace("\r\n", "\n").strip()


def _answer(value: Any) -> str:
    if isinstance(value, float | bool):
        raise ValueError("in quotes, since replies are compared with it as text")
    return script(str(value) if type(value) is int else value)


def _flag(value: Any) -> bool:
    if type(value) is not bool:
        raise ValueError("true or false")
    return value


def _whole(least: int, most: int) -> Reader:
    def read(value: Any) -> int:
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return value

    return read


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0.1 <= value <= 86_400:
        raise ValueError("a number of seconds from 0.1 to 86,400")
    return float(value)


def _network(value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in ("none", "setup", "always"):
        raise ValueError('"none", "setup" or "always"')
    return value.lower()


def _absolute_path(value: Any) -> str:
    if not _text(value).startswith("/"):
        raise ValueError("an absolute path")
    return posixpath.normpath(_text(value))


def _paths(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(path, str) for path in value):
        raise ValueError('a list of paths, such as ["src"]')
    paths = tuple(posixpath.normpath(_text(path)) for path in value)
    if any(not path.strip("/") or ".." in path.split("/") or set(path) & set("*?\\") for path in paths):
        raise ValueError("files or folders other than /, without .., \\ or wildcards")
    return paths


CASE: dict[str, Reader] = {"instruction": _text, "answer": _answer, "kind": _text, "solution": script}
MACHINE: dict[str, Reader] = {
    "image": _text,
    "user": _text,
    "workdir": _absolute_path,
    "shell": _absolute_path,
    "network": _network,
    "setup_timeout": _seconds,
    "read_only": _flag,
}
SETTINGS: dict[str, Reader] = {
    "version": int,
    "instruction": _text,
    "answer": _answer,
    "kind": _text,
    **MACHINE,
    "judge_paths": _paths,
    "max_turns": _whole(1, 10_000),
    "command_timeout": _seconds,
    "check_timeout": _seconds,
    "output_limit": _whole(16, 2**24),
}
