import codecs
import json
import random
from pathlib import Path

import pytest

from tercet import cli
from tercet.rl import load_tasks
from tercet.rl._client import Excerpt, Watch
from tercet.rl._episode import command_of
from tercet.rl._file_questions import write_family
from tercet.rl._task import File, Machine, Task

# Version 1 with every setting. Later releases must read it as this one does.
VERSION_1 = {
    "task.toml": """version = 1
image = "python:3.12"
user = "root"
workdir = "/testbed/"
shell = "/bin/sh"
network = "always"
read_only = false
kind = "repair"
answer = "42"
judge_paths = ["./src/", "/etc/app.conf"]
max_turns = 3
setup_timeout = 10
command_timeout = 2.5
check_timeout = 30
output_limit = 100
""",
    "instruction.md": "Mend the café.\n\nThen stop.\n",
    "setup.sh": "make\nmake install\n",
    "check.sh": "make test\n",
    "solution.sh": "touch done\n",
    "files/src/.hidden": "a\r\n",
    "tests/expected": "b",
}
SMALLEST = 'version = 1\ninstruction = "Add."\nanswer = "2"\n'


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def test_version_1_is_read_whole(tmp_path):
    folder = write(tmp_path / "mend", VERSION_1)
    (folder / "files/empty").mkdir()
    (folder / "tests/expected").chmod(0o700)
    machine = Machine(
        image="python:3.12",
        user="root",
        workdir="/testbed",
        shell="/bin/sh",
        network="always",
        files=(File("empty", None), File("src/.hidden", b"a\r\n")),
        setup="make\nmake install",
        setup_timeout=10,
    )
    assert load_tasks(folder) == [
        Task(
            name="mend",
            instruction="Mend the café.\n\nThen stop.",
            kind="repair",
            machine=machine,
            answer="42",
            check="make test",
            tests=(File("expected", b"b", 0o755),),
            solution="touch done",
            judge_paths=("src", "/etc/app.conf"),
            max_turns=3,
            command_timeout=2.5,
            check_timeout=30,
            output_limit=100,
        )
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda name, text: (name, codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()),
        lambda name, text: (name, text.encode("utf-16")),
        lambda name, text: (name.upper(), "\n" + text.replace("max_turns", "Max-Turns")),
    ],
    ids=["Notepad", "PowerShell", "other case"],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, save):
    saved = dict((name, text) if "/" in name else save(name, text) for name, text in VERSION_1.items())
    assert load_tasks(write(tmp_path / "a/task", saved)) == load_tasks(write(tmp_path / "b/task", VERSION_1))


def test_cases_share_a_machine_and_are_named_by_line(tmp_path):
    cases = '{"instruction": "One?", "answer": 1}\n\n{"Instruction": "Two?", "kind": "even", "answer": null}\n'
    write(tmp_path, {"sums/easy/task.toml": SMALLEST, "sums/easy/cases.jsonl": cases, ".git/task.toml": "broken"})
    (tmp_path / "sums/again").symlink_to(tmp_path)
    one, two = load_tasks(tmp_path)
    assert (one.name, one.answer, two.name, two.answer, two.kind) == ("sums/easy:1", "1", "sums/easy:3", "2", "even")
    assert one.machine is two.machine


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": "version = 2\nnovelty = 1"}, "version 2, and this release reads version 1"),
        ({"task.toml": 'instruction = "x"'}, "must begin with `version = 1`"),
        ({"task.toml": "version = 1\nanswer = yes"}, r"task.toml: .*line 2"),
        ({"task.toml": SMALLEST + "max_turn = 2"}, "did you mean 'max_turns'"),
        ({"task.toml": SMALLEST + "max_turns = true"}, "'max_turns' must be a whole number"),
        ({"task.toml": SMALLEST + "command_timeout = nan"}, "a number of seconds"),
        ({"task.toml": SMALLEST + 'ANSWER = "3"'}, "given twice"),
        ({"task.toml": SMALLEST + 'judge_paths = ["a/../../b"]'}, "without .."),
        ({"task.toml": SMALLEST + 'judge_paths = ["*.py"]'}, "wildcards"),
        ({"task.toml": SMALLEST + 'judge_paths = ["src"]'}, "check.sh, which is missing"),
        ({"task.toml": SMALLEST + "deep = " + "[" * 5000}, "nested"),
        ({"task.toml": SMALLEST.encode() + b"# caf\xe9"}, "line 4 is not UTF-8"),
        ({"task.toml": 'version = 1\nanswer = "2"'}, "no instruction"),
        ({"task.toml": 'version = 1\ninstruction = "x"'}, "nothing judges it"),
        ({"instruction.md": "Again"}, "keep one"),
        ({"check.sh": " \n"}, "check.sh: it must be text that is not empty"),
        ({"setup.sh": "x" * 100_001}, "at most 100,000 bytes"),
        ({"cases.jsonl": "{}\n[]"}, "line 2: each line must be one JSON object"),
        ({"cases.jsonl": '{"answer": 0.10}'}, "in quotes"),
        ({"cases.jsonl": '{"instruction": "\\ud800"}'}, "surrogate"),
        ({"cases.jsonl": "\n"}, "no case"),
        ({"files": "text"}, "must be a folder"),
    ],
)
def test_a_bad_task_is_refused_with_its_cause(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        load_tasks(write(tmp_path, {"task.toml": SMALLEST} | files))


def test_a_task_is_never_left_out_in_silence(tmp_path, capsys):
    write(tmp_path, {"a/task.toml": SMALLEST, "b/check.sh": "true", "b/task.toml.txt": SMALLEST})
    assert cli.main(["tasks", "list", str(tmp_path)]) == 1
    assert "has a check.sh but no task.toml" in capsys.readouterr().err


def test_a_link_does_not_bring_the_hosts_files_in(tmp_path):
    write(tmp_path, {"task.toml": SMALLEST, "files/a": ""})
    (tmp_path / "files/link").symlink_to(Path(__file__))
    with pytest.raises(ValueError, match="is a link"):
        load_tasks(tmp_path)


def test_the_family_holds_names_out_and_demonstrates_form_only(tmp_path):
    write_family(tmp_path, 3, (60, 6), (30, 6), 600)
    train, heldout = load_tasks(tmp_path / "train"), load_tasks(tmp_path / "heldout")
    unseen = {file.path for file in heldout[0].machine.files}
    demonstrations = (tmp_path / "demonstrations.jsonl").read_text()
    assert (len(train), len(heldout), len(unseen)) == (66, 36, 51)
    assert all(unseen & set(task.instruction.split()) for task in heldout)
    assert not any(name in demonstrations or name in {file.path for file in train[0].machine.files} for name in unseen)

    chats = [json.loads(line)["messages"] for line in demonstrations.splitlines()]
    for_first_line = [command_of(chat[1]["tool_calls"][0]) for chat in chats if "first line" in chat[0]["content"]]
    assert {command.splitlines()[0] for command in for_first_line} == {"# first"}
    assert {command.split()[2] for command in for_first_line} == {"head", "tail", "wc", "sort", "grep"}
    for_a_word = [command_of(chat[1]["tool_calls"][0]) for chat in chats if chat[0]["content"].startswith("Find")]
    assert {command.split()[3] for command in for_a_word} == {"head", "tail", "wc", "sort", "grep"}
    assert sum("-m1" in command for command in for_a_word) / len(for_a_word) == pytest.approx(1 / 6, abs=0.1)


def test_an_excerpt_does_not_depend_on_how_the_output_was_cut_up():
    rng = random.Random(0)
    for _ in range(200):
        pieces = ["".join(rng.choices("abc", k=rng.randrange(12))) for _ in range(rng.randrange(8))]
        whole, excerpt = "".join(pieces), Excerpt(21)
        for piece in pieces:
            excerpt.add(piece.encode())
        shortened = f"{whole[:10]}\n[{len(whole) - 21} bytes left out]\n{whole[-11:]}"
        assert excerpt.text() == (whole if len(whole) <= 21 else shortened)


def test_what_seems_meant_as_a_task_or_its_part_is_not_passed_over_in_silence(tmp_path, capsys):
    names = ("a/Dockerfile", "a/set-up.sh", "a/file/x", "a/inner/task.toml", "a/README.md", "b/task.toml.txt")
    for name in (*names, "a/setup.sh~"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("")
    (tmp_path / "a/task.toml").write_text(SMALLEST)
    assert len(load_tasks(tmp_path)) == 1
    told = {Path(line.split()[1]).name for line in capsys.readouterr().err.splitlines()}
    assert told == {"Dockerfile", "set-up.sh", "setup.sh~", "file", "inner", "b"}


def test_an_empty_set_up_and_a_cases_id_are_read_but_a_script_for_another_program_is_not(tmp_path):
    texts = {"task.toml": SMALLEST, "setup.sh": "\n", "cases.jsonl": '{"id": 7}', "check.sh": "#!/bin/bash -x\ntrue"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert load_tasks(tmp_path)[0].machine.setup is None
    (tmp_path / "check.sh").write_text("#!/usr/bin/env python3\nexit(0)")
    with pytest.raises(ValueError, match=r"check\.sh: the task's shell runs it"):
        load_tasks(tmp_path)


@pytest.mark.parametrize(("heard", "was_stalled"), [(range(3, 61, 3), False), ([3, 6, 40, 43, 60], True), ([75], True)])
def test_a_guest_that_was_silent_for_long_has_stalled(heard, was_stalled):
    watch = Watch(60, 0)
    for moment in heard:
        watch.hear(moment)
    assert watch.was_stalled == was_stalled
