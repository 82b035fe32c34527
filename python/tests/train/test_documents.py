import gzip
import json
import os
import random
from pathlib import Path

import pytest

from tercet.train import documents, text_files

TEXTS = ["Grüße, 世界\nsecond line\n", "one\u2028line 🙂"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(path):
    reports = []
    return ["".join(document) for document in documents.read_documents(path, reports.append)], reports


@pytest.fixture(autouse=True, params=[5, 1 << 20])
def block_bytes(request, monkeypatch):
    """Small blocks cut through characters, line ends and records."""
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", request.param)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(("name", "content", "expected"), [("a.txt", TEXTS[0], TEXTS[:1]), ("a.jsonl", JSONL, TEXTS)])
def test_byte_order_marks_and_newlines_make_no_difference(tmp_path, newline, encoding, name, content, expected):
    (tmp_path / name).write_bytes(("\ufeff" + content.replace("\n", newline)).encode(encoding))
    assert read(tmp_path / name) == (expected, [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.JSONL", JSONL),
        ("a.json", JSONL),
        ("a.jsonl.txt", "\n" + JSONL),
        ("a.jsonl", "\n  \n" + JSONL.replace("}\n", "}  \n\n")),
        ("a.jsonl", JSONL.rstrip("\n")),
        ("a.jsonl", JSONL.replace('"text"', '"Text"')),
        ("a.jsonl", JSONL.replace("{", "\ufeff{")),
        ("a.jsonl", JSONL.replace("\\n", "\\r\\n")),
    ],
)
def test_jsonl_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == (TEXTS, [])


def test_a_stray_zero_does_not_make_text_binary(tmp_path):
    (tmp_path / "a.txt").write_text("name\0\n")
    assert read(tmp_path / "a.txt") == (["name\0\n"], [])


def test_any_text_survives_jsonl(tmp_path):
    draw = random.Random(0)
    alphabet = 'ab "\\{}\n\t\0\x0b\x1c\x85\u2028\u2029\ufeffé世🙂'
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(30))) for _ in range(300)]
    lines = [json.dumps({"text": text}, ensure_ascii=draw.random() < 0.5) for text in texts]
    (tmp_path / "a.jsonl").write_bytes("\n".join(lines).encode())
    assert read(tmp_path / "a.jsonl") == (texts, [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "line 3: Unterminated string"),
        (b'{"body": "x"}', r'line 3: expected one "text" field, but the fields are \["body"\]'),
        (b'{"Text": "x", "TEXT": "y"}', 'line 3: expected one "text" field'),
        (b'{"text": null}', 'line 3: "text" must be a string, not null'),
        (b'[{"text": "x"}]', "line 3: each line must be one JSON object"),
        pytest.param(b"[" * 200_000, "line 3: the JSON is nested too deeply", id="deep"),
        (b'{"text": "caf\xe9"}', r"not UTF-8 \(byte 0xe9 in line 3\)"),
        (b"\x00\x00\x1f\x8b", "not plain text"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=rf"a\.jsonl.*{message}"):
        read(tmp_path / "a.jsonl")


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(tmp_path):
    files = {"b.md": b"b", "a.jsonl": JSONL.encode(), "sub/c": b"c", ".git/x": b"x", ".x": b"x", "d.png": b"\0P\0"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "sub" / "cycle").symlink_to(tmp_path)
    texts, reports = read(tmp_path)
    assert texts == [*TEXTS, "b", "c"]
    assert len(reports) == 1
    assert "d.png is not plain text" in reports[0]


def test_a_line_that_is_too_long_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE", 100)
    (tmp_path / "a.jsonl").write_text(JSONL + "x" * 200)
    with pytest.raises(ValueError, match="line 3: it is longer than the limit of 100"):
        read(tmp_path)


def test_no_part_of_a_file_that_turns_binary_is_read(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"a long header of text\n\xff")
    assert read(tmp_path)[0] == []


def test_a_pipe_is_read():
    source, sink = os.pipe()
    os.write(sink, JSONL.encode())
    os.close(sink)
    with os.fdopen(source):
        assert read(Path(f"/dev/fd/{source}")) == (TEXTS, [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.TXT", "a.md", "shard-0001"])
@pytest.mark.parametrize("newline", [b"\n", b"\r"])
@pytest.mark.parametrize("damage", [b"caf\xe9", b"\0\0\0"])
def test_damaged_text_in_a_folder_stops_the_run(tmp_path, name, newline, damage):
    (tmp_path / name).write_bytes(newline.join([b'{"text": "fine"}', b"", damage]))
    with pytest.raises(ValueError, match=rf"{name} is not .* line 3\)"):
        read(tmp_path)


def test_what_is_not_a_file_is_reported(tmp_path):
    (tmp_path / "a.txt").symlink_to("nothing")
    (tmp_path / "b.txt").symlink_to("b.txt")
    os.mkfifo(tmp_path / "c.txt")
    causes = {"a.txt": "a broken link", "b.txt": "a broken link", "c.txt": "not a regular file"}
    assert read(tmp_path) == ([], [f"left out: {tmp_path / name} is {cause}" for name, cause in causes.items()])


def test_data_named_like_a_run_is_read(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "metrics.jsonl").write_bytes(JSONL.encode())
    assert read(tmp_path) == (TEXTS, [])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_and_gzip_read_alike_by_name_and_in_a_folder(tmp_path, indent):
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in TEXTS], indent=indent))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(JSONL.encode()))
    assert read(tmp_path / "a.json") == read(tmp_path / "b.jsonl.gz") == (TEXTS, [])
    assert read(tmp_path) == (TEXTS * 2, [])
    (tmp_path / "c.json").write_text('[{"content": "x"}]')
    assert "read as plain text: 1 JSON" in read(tmp_path)[1][0]
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(JSONL.encode())[:-9])
    with pytest.raises(ValueError, match="cannot be unpacked"):
        read(tmp_path)
