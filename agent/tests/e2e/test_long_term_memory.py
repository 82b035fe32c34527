"""`remember` and `recall` with the real embedding model, and with an embeddings server."""

import contextlib
import http.server
import json
import os
import random
import shutil
import sqlite3
import subprocess
import threading
import time
import zlib

import numpy as np
import pytest
from agent_harness import PROGRAM
from real_parts import model_file

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="tercet-agent is not built")

MANUAL = """# Plant manual

## Coolant
Replace the coolant filter on line 3 every 400 operating hours.

## Visitors
Guests sign in at the café by the north gate and wear a yellow vest.
"""


class Memory:
    def __init__(self, state):
        self.state = state

    def command(self, name, *arguments):
        return [PROGRAM, name, "--state", self.state, "--json", *arguments]

    def __call__(self, name, *arguments, stdin=b""):
        done = subprocess.run(self.command(name, *arguments), input=stdin, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    def error(self, name, *arguments, before=()):
        done = subprocess.run([*before, *self.command(name, *arguments)], capture_output=True, text=True, check=False)
        assert done.returncode == 1, done.stderr
        return done.stderr

    def texts(self, query, *arguments):
        return [passage["text"] for passage in self("recall", query, *arguments)["passages"]]

    def vectors(self):
        (index,) = self.state.glob("memory/*/index.db")
        with contextlib.closing(sqlite3.connect(index)) as database:
            rows = database.execute("SELECT text, vector FROM passages").fetchall()
        return {text: np.frombuffer(vector, np.float32) for text, vector in rows}


@pytest.fixture
def memory(tmp_path):
    return Memory(tmp_path / "state")


@pytest.fixture
def minilm():
    return model_file("embedder")


class Embeddings(http.server.BaseHTTPRequestHandler):
    """Equal texts get equal vectors, which `server.weights` changes."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seeds = [zlib.crc32((self.server.weights + text).encode()) for text in request["input"]]
        data = [{"embedding": np.random.default_rng(seed).normal(size=16).tolist()} for seed in seeds]
        with contextlib.suppress(ConnectionError):  # the client may have been killed
            self.send_response(self.server.status if self.path == "/v1/embeddings" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def served():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Embeddings) as server:
        server.weights, server.status, server.url = "a", 200, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def write_records(file, texts):
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def test_documents_are_found_by_meaning_replaced_and_deleted(memory, minilm, tmp_path):
    manual = tmp_path / "manual.md"
    manual.write_text(MANUAL)
    assert memory("remember", "--embedder", minilm, manual, "The night shift's foreman keeps the keys.")["added"] == 2
    best = memory("recall", "what must a visitor put on?")["passages"][0]
    assert (best["document"], best["line"]) == (str(manual), 7)

    manual.write_text(MANUAL.replace("yellow vest", "blue helmet"))
    assert memory("remember", manual)["replaced"] == 1
    before = memory.texts("what must a visitor put on?")
    assert "blue helmet" in before[0]
    assert "yellow" not in "".join(before)
    shutil.rmtree(memory.state / "memory")
    assert memory.texts("what must a visitor put on?") == before

    assert memory("remember", "--forget", os.path.relpath(manual)) == {"deleted": 1}
    assert memory.texts("what must a visitor put on?") == ["The night shift's foreman keeps the keys."]


def test_vectors_match_the_original_weights_under_the_reference_tokenizer(memory, minilm, tmp_path):
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)  # more only spin on a busy machine
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    try:
        reference = transformers.BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    except OSError as error:
        pytest.skip(f"the original weights cannot be downloaded: {error}")
    tokenizer = tokenizers.Tokenizer.from_str(
        json.dumps(json.loads((minilm / "tokenizer.json").read_text()) | {"padding": None, "truncation": None})
    )
    words = (
        "Pump unaffable DON'T e-mail 3.14 $5+x² Zürich İstanbul ΟΔΟΣ straße ﬁne 泵停了 ポンプ 펌프 насос مضخة पंप ปั๊ม 🙂 "
        f"a\u200bb soft\u00adhyphen no\u00a0break e\u0301 «so» — x\x07y \ufffd {'q' * 101} tab\there"
    ).split(" ")
    seeded = random.Random(1)
    texts = [" ".join(seeded.sample(words, seeded.randint(1, 12))) for _ in range(40)]
    memory("remember", "--embedder", minilm, write_records(tmp_path / "t.jsonl", [*texts, "1, 2; " * 300]))

    vectors = memory.vectors()
    assert set(texts) < set(vectors)
    for text, vector in vectors.items():
        tokens = torch.tensor([tokenizer.encode(text).ids])
        assert tokens.numel() <= 256
        with torch.no_grad():
            expected = torch.nn.functional.normalize(reference(tokens).last_hidden_state.mean(1))[0]
        np.testing.assert_allclose(vector, expected, rtol=0, atol=1e-5, err_msg=text)


def test_the_local_embedder_opens_no_socket_and_writes_nothing_at_home(memory, minilm, tmp_path):
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    confined = ["unshare", "--map-root-user", "--net", "strace", "-f", "-e", "trace=socket", "-o", trace]
    if not shutil.which("strace") or subprocess.run([*confined, "true"], check=False).returncode != 0:
        pytest.skip("needs strace, and a network namespace")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    environment |= {"HOME": str(home), "ORT_DISABLE_TELEMETRY": "0", "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([*confined, *memory.command("remember", "--embedder", minilm, "a b")], env=environment, check=True)
    assert "socket(" not in trace.read_text()
    assert not list(home.iterdir())


def test_a_moved_model_is_the_same_and_an_edited_one_is_not(memory, minilm, tmp_path):
    memory("remember", "--embedder", minilm, "The valve is open.")
    moved = tmp_path / "moved"
    moved.mkdir()
    (moved / "model.onnx").symlink_to(next(minilm.rglob("model.onnx")))
    tokenizer = (minilm / "tokenizer.json").read_text()
    (moved / "tokenizer.json").write_text(tokenizer)
    assert memory.texts("valve", "--embedder", moved) == ["The valve is open."]

    (moved / "tokenizer.json").write_text(tokenizer.replace('"kettle"', '"qqkettle"'))
    assert "the embedding model has changed" in memory.error("recall", "valve")
    assert memory("remember", "--rebuild") == {"indexed": 1}
    assert "the embedding model has changed" in memory.error("remember", "--embedder", minilm, "a new fact")
    assert memory.texts("valve") == ["The valve is open."]


def test_a_broken_model_or_runtime_is_named(memory, minilm, tmp_path):
    assert "needs an embedding model" in memory.error("remember", "a fact")
    assert "a folder with tokenizer.json" in memory.error("remember", "--embedder", tmp_path, "a fact")
    shutil.copy(minilm / "tokenizer.json", tmp_path)
    (tmp_path / "model.onnx").write_text("a download that was cut short")
    assert f"cannot run {tmp_path}/model.onnx" in memory.error("remember", "--embedder", tmp_path, "a fact")
    without = ["env", f"TERCET_ONNXRUNTIME={tmp_path}/absent.so"]
    assert "pip install onnxruntime" in memory.error("remember", "--embedder", minilm, "a fact", before=without)


def test_common_encodings_read_alike(memory, served, tmp_path):
    western = "Le café près de l'entrée coûte 5 €.\nDie Tür ist für Gäste geöffnet."
    cases = {
        **dict.fromkeys(["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"], western),
        "cp1251": "Насос нужно проверять каждую неделю.\nФильтр меняют ежемесячно.",  # noqa: RUF001
        "shift_jis": "ポンプは毎週点検してください。\nフィルターは毎月交換します。",
        "gb18030": "水泵每周都要检查一次。\n过滤器每个月更换一次，并且记录时间。",  # noqa: RUF001
    }
    for encoding, text in cases.items():
        file = tmp_path / f"{encoding}.txt"
        file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        memory("remember", "--embedder", served.url, "--name", "only", file)
        assert memory.texts("anything") == [text], encoding
    memory("remember", "--name", "only", "--encoding", "cp437", "-", stdin="Tür".encode("cp437"))
    assert memory.texts("anything") == ["Tür"]


def test_bad_input_adds_nothing(memory, served, tmp_path):
    memory("remember", "--embedder", served.url, "the first fact")
    good = write_records(tmp_path / "good.jsonl", ["fine"])
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": oops}\n')
    (tmp_path / "photo.txt").write_bytes(bytes(range(256)))
    assert "bad.jsonl: line 2" in memory.error("remember", good, tmp_path / "bad.jsonl")
    assert "photo.txt: it is not text" in memory.error("remember", good, tmp_path / "photo.txt")
    assert "there is no file" in memory.error("remember", good, "my notes.md")
    good.write_text("")
    assert "it is empty" in memory.error("remember", good)
    assert "no document is named" in memory.error("remember", "--forget", "unknown")
    assert len(memory("remember", "--list")) == 1


def test_a_served_embedder_may_be_down_but_not_swapped(memory, served):
    memory("remember", "--embedder", served.url, "the first fact")
    served.status = 503
    assert memory("remember", "the second fact")["waiting"] == 1
    assert "answered 503" in memory.error("recall", "the second fact")
    served.status, served.weights = 200, "b"
    assert "the embedding model has changed" in memory.error("recall", "the second fact")
    served.weights = "a"
    assert memory.texts("the second fact") == ["the second fact", "the first fact"]


def test_an_embedder_outside_the_boundary_is_refused(memory):
    confined = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*confined, "true"], check=False).returncode != 0:
        pytest.skip("needs a network namespace")
    message = memory.error("remember", "--embedder", "http://embedder.invalid/v1", "a fact", before=confined)
    assert "embedder.invalid" in message
    assert "boundary" in message


def test_kills_while_adding_leave_a_whole_memory(memory, served, tmp_path):
    seeded = random.Random(2)
    memory("remember", "--embedder", served.url, "--name", "first", "acknowledged before the kills")
    start = time.monotonic()
    memory("remember", write_records(tmp_path / "facts.jsonl", [f"fact {number}" for number in range(300)]))
    duration = time.monotonic() - start
    for version in range(8):
        texts = [f"fact {number}, version {version}" for number in range(300)]
        with subprocess.Popen(memory.command("remember", write_records(tmp_path / "facts.jsonl", texts))) as process:
            time.sleep(seeded.uniform(0, duration))
            process.kill()
        found = memory.texts("acknowledged before the kills", "-k", "1000")
        assert found[0] == "acknowledged before the kills"
        assert len(found) == 301
        assert len({text.partition(",")[2] for text in found[1:]}) == 1, "two versions of one file are mixed"


def test_a_full_disk_is_named_and_loses_nothing(served, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    large = write_records(tmp_path / "large.jsonl", [f"{number} {'word ' * 80}" for number in range(600)])
    script = """mount -t tmpfs -o size=900k none "$1" || exit 77
        "$0" remember --state "$1" --embedder "$2" 'the first fact'
        "$0" remember --state "$1" "$3" && exit 1
        mount -o remount,size=20m "$1" && "$0" remember --state "$1" "$3" || exit 1
        "$0" recall --state "$1" 'the first fact'"""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, PROGRAM, disk, served.url, large]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 77 or done.stderr.startswith("unshare:"):
        pytest.skip("needs a mount namespace")
    assert done.returncode == 0, done.stderr
    assert "the disk is full" in done.stderr
    assert "1.000  note-" in done.stdout
