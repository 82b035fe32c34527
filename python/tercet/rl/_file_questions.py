"""A generated family of shell tasks: questions about files whose lines are `word number`.

The fine-tuning data repeats each question's word and kind in a comment, and follows it with a random valid command. So
it teaches the form of a tool call and of an answer, and only reward can teach which command answers which question.
"""

import dataclasses
import itertools
import json
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tercet.rl._episode import Message, tool_call

_COLOURS = "red blue green black white gray brown pink gold silver amber coral olive plum teal ivory".split()  # noqa: SIM905
_ANIMALS = "fox owl bear wolf deer hawk frog crab seal mole swan toad lynx hare duck goat".split()  # noqa: SIM905
_WORDS = "apple pear lemon mango peach grape melon cherry onion bean rice corn".split()  # noqa: SIM905
_SAVED = "out"

Lines = Sequence[tuple[str, int]]


class _Kind(NamedTuple):
    wordings: tuple[str, str]
    command: str
    output: Callable[[Lines, str], object]

    @property
    def takes_word(self) -> bool:
        return "{word}" in self.command


def _line(entry: tuple[str, int] | None) -> str:
    return f"{entry[0]} {entry[1]}" if entry else ""


_KINDS = {
    "first": _Kind(
        ("Show the first line of {file}", "What is at the top of {file}"),
        "head -1 {file}",
        lambda lines, _: _line(lines[0]),
    ),
    "last": _Kind(
        ("Show the last line of {file}", "What is at the end of {file}"),
        "tail -1 {file}",
        lambda lines, _: _line(lines[-1]),
    ),
    "length": _Kind(
        ("Count the lines of {file}", "How long is {file}"),
        "wc -l < {file}",
        lambda lines, _: len(lines),
    ),
    "largest": _Kind(
        ("Show the largest entry of {file}", "What has the highest number in {file}"),
        "sort -k2 {file} | tail -1",
        lambda lines, _: _line(max(lines, key=lambda entry: entry[1])),
    ),
    "count": _Kind(
        ("Count {word} in {file}", "How often is {word} in {file}"),
        "grep -c {word} {file}",
        lambda lines, word: sum(entry[0] == word for entry in lines),
    ),
    "entry": _Kind(
        ("Find {word} in {file}", "What is the entry for {word} in {file}"),
        "grep -m1 {word} {file}",
        lambda lines, word: _line(next((entry for entry in lines if entry[0] == word), None)),
    ),
}


@dataclasses.dataclass(frozen=True)
class _Sheet:
    name: str
    lines: Lines

    @classmethod
    def draw(cls, name: str, rng: random.Random) -> "_Sheet":
        """No two kinds of question have the same answer, so no wrong command is right by luck."""
        while True:
            numbers = rng.sample(range(10, 40), rng.randint(6, 15))
            sheet = cls(name, [(rng.choice(_WORDS), number) for number in numbers])
            if sheet.fair_words():
                return sheet

    def fair_words(self) -> list[str]:
        return [
            word
            for word in dict(self.lines)
            if len({kind.output(self.lines, word) for kind in _KINDS.values()}) == len(_KINDS)
        ]

    def ask(self, kind: str, word: str, rng: random.Random, *, saved: bool) -> str:
        question = rng.choice(_KINDS[kind].wordings).format(file=self.name, word=word)
        return f"{question} and save it in {_SAVED}" if saved else question

    def solve(self, kind: str, word: str, *, saved: bool) -> tuple[str, str]:
        """A command, and the answer that it gives."""
        command = _KINDS[kind].command.format(file=self.name, word=word)
        return f"{command} > {_SAVED}" if saved else command, str(_KINDS[kind].output(self.lines, word))


def write_family(
    folder: Path, seed: int, train: tuple[int, int], heldout: tuple[int, int], demonstrations: int
) -> None:
    """Writes train/, heldout/ and demonstrations.jsonl. Each pair counts tasks that read, and tasks that write."""
    rng = random.Random(seed)
    names = [f"{colour}.{animal}" for colour, animal in itertools.product(_COLOURS, _ANIMALS)]
    rng.shuffle(names)
    unseen, seen = names[: len(names) // 5], names[len(names) // 5 :]
    for split, own_names, counts in ("train", seen, train), ("heldout", unseen, heldout):
        sheets = [_Sheet.draw(name, rng) for name in own_names]
        _write_tasks(folder / split / "read", sheets, counts[0], rng, saved=False)
        _write_tasks(folder / split / "write", sheets, counts[1], rng, saved=True)
    _write_lines(
        folder / "demonstrations.jsonl", ({"messages": _demonstrate(seen, rng)} for _ in range(demonstrations))
    )


def _write_tasks(folder: Path, sheets: Sequence[_Sheet], count: int, rng: random.Random, *, saved: bool) -> None:
    def case(kind: str) -> object:
        sheet = rng.choice(sheets)
        word = rng.choice(sheet.fair_words())
        solution, answer = sheet.solve(kind, word, saved=saved)
        instruction = sheet.ask(kind, word, rng, saved=saved)
        return {"instruction": instruction, "answer": answer, "kind": "saved" if saved else kind, "solution": solution}

    (folder / "files").mkdir(parents=True)
    for sheet in sheets:
        (folder / "files" / sheet.name).write_text("".join(f"{_line(entry)}\n" for entry in sheet.lines))
    settings = (
        'version = 1\nimage = "base"\nshell = "/bin/sh"\nmax_turns = 2\ncommand_timeout = 20\noutput_limit = 64\n'
    )
    (folder / "task.toml").write_text(settings + ("" if saved else "read_only = true\n"))
    if saved:
        (folder / "check.sh").write_text(f'test "$(cat {_SAVED})" = "$TERCET_ANSWER"\n')
    _write_lines(folder / "cases.jsonl", map(case, itertools.islice(itertools.cycle(_KINDS), count)))


def _demonstrate(names: Sequence[str], rng: random.Random) -> list[Message]:
    sheet, saved = _Sheet.draw(rng.choice(names), rng), rng.random() < 0.1
    word = rng.choice(sheet.fair_words())
    # Copying the word is the slowest part of the form to learn, so questions with one come twice as often.
    (asked,) = rng.choices(list(_KINDS), [1 + kind.takes_word for kind in _KINDS.values()])
    done = rng.choice(list(_KINDS))
    comment = f"# {word} {asked}" if _KINDS[asked].takes_word else f"# {asked}"
    command, output = sheet.solve(done, word, saved=saved)
    return [
        {"role": "user", "content": sheet.ask(asked, word, rng, saved=saved)},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "call", **tool_call(f"{comment}\n{command}")}]},
        {"role": "tool", "tool_call_id": "call", "content": "" if saved else output},
        {"role": "assistant", "content": "Done" if saved else output},
    ]


def _write_lines(path: Path, records: Iterator[object]) -> None:
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
