"""`init`, against a stand-in for the model hub."""

import hashlib
import random
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

try:
    import tomllib
except ImportError:  # Python 3.10, where pytest brings tomli
    import tomli as tomllib

DEFAULT_MODEL = "ibm-granite/granite-4.0-micro-GGUF/granite-4.0-micro-Q4_K_M.gguf"


def gguf(template="{{ tools }}", context=131072):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    entries = [
        text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("tools"),
        text("tokenizer.ggml.scores") + struct.pack("<IIQ2f", 9, 6, 2, 0, 0),
        text("llama.context_length") + struct.pack("<II", 4, context),
        text("tokenizer.chat_template") + struct.pack("<I", 8) + text(template),
    ]
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries)) + b"".join(entries)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        owner, repository, form, _, file = self.path[1:].split("/", 4)
        body, status, headers = hub.files.get(f"{owner}/{repository}/{file}"), 200, {}
        if body is None or (form == "raw" and not hub.checksums):
            body, status = b"", 404
        elif form == "raw" and not file.endswith(".json"):
            digest = hashlib.sha256(body).hexdigest()
            body = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(body)}\n".encode()
        elif form == "resolve":
            body, status, headers = b"", 302, {"Location": self.path.replace("/resolve/", "/blob/")}
        elif form == "blob":
            hub.ranges.append(self.headers["Range"])
            if self.headers["Range"] and hub.serves_ranges:
                body, status = body[int(self.headers["Range"][6:-1]) :], 206
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(hub.damage(body) if form == "blob" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {
            DEFAULT_MODEL: gguf() + random.Random(0).randbytes(100_000),
            "Xenova/all-MiniLM-L6-v2/tokenizer.json": b"{}",
            "Xenova/all-MiniLM-L6-v2/1_Pooling/config.json": b"{}",
            "Xenova/all-MiniLM-L6-v2/onnx/model.onnx": b"weights",
        }
        server.ranges, server.serves_ranges, server.checksums, server.damage = [], True, True, bytes
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def written(folder):
    return tomllib.loads((folder / "agent.toml").read_text())


def downloaded(folder):
    return (folder / written(folder)["model"]["command"][2]).read_bytes()


def test_downloads_the_models_and_writes_a_configuration_that_can_move(agent, hub, tmp_path):
    agent("init", tmp_path / "first")
    site = (tmp_path / "first").rename(tmp_path / "second")
    config = written(site)
    assert downloaded(site) == hub.files[DEFAULT_MODEL]
    assert (site / config["embedder"]["path"] / "onnx/model.onnx").read_bytes() == b"weights"
    assert (site / config["embedder"]["path"] / "1_Pooling/config.json").exists()
    assert config["model"]["context_tokens"] == 8192
    assert "constrained" not in config["model"]
    assert str(tmp_path) not in (site / "agent.toml").read_text()
    assert "exists already" in agent("init", site, status=1).stderr


def test_fits_the_configuration_to_a_local_model(agent, hub, tmp_path):
    model = tmp_path / 'a "quoted"\\é\nname.gguf'
    model.write_bytes(gguf("{{ messages }}", context=2048))
    agent("init", tmp_path / "site", "--model", model, "--port", "21000")
    config = written(tmp_path / "site")
    assert config["model"]["command"][2] == str(model)
    assert config["model"]["url"] == "http://127.0.0.1:21000/v1"
    assert (config["model"]["constrained"], config["model"]["context_tokens"]) == (True, 2048)
    assert config["memory"] == {"tools": False}
    assert not list((tmp_path / "site").rglob("*.gguf"))


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_an_interrupted_download_goes_on(agent, hub, tmp_path, serves_ranges):
    hub.damage = lambda body: body[:40_000]
    agent("init", tmp_path, "--embedder", "none", status=1)
    assert not (tmp_path / "agent.toml").exists()
    hub.damage, hub.serves_ranges = bytes, serves_ranges
    agent("init", tmp_path, "--embedder", "none")
    assert downloaded(tmp_path) == hub.files[DEFAULT_MODEL]
    assert "embedder" not in written(tmp_path)
    assert hub.ranges[-1] == ("bytes=40000-" if serves_ranges else None)


def test_a_damaged_download_is_thrown_away(agent, hub, tmp_path):
    hub.damage = lambda body: body[:-1] + bytes([body[-1] ^ 1])
    assert "checksum" in agent("init", tmp_path, "--embedder", "none", status=1).stderr
    assert list((tmp_path / "models").iterdir()) == []


def test_says_when_a_mirror_has_no_checksums(agent, hub, tmp_path):
    hub.checksums = False
    assert "gives no checksum" in agent("init", tmp_path).stderr
    assert downloaded(tmp_path) == hub.files[DEFAULT_MODEL]


def test_downloads_every_part_of_a_split_model(agent, hub, tmp_path):
    names = [f"big-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    hub.files |= {f"maker/big/q4/{name}": gguf() for name in names}
    agent("init", tmp_path, "--model", f"maker/big/q4/{names[0]}", "--embedder", "none")
    assert sorted(file.name for file in (tmp_path / "models").iterdir()) == names


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--model", "maker/model/absent.gguf"], "answered 404"),
        (["--model", "/no/such/model.gguf"], "neither a file nor"),
        (["--model", "maker/model/../../up.gguf"], "neither a file nor"),
        (["--embedder", "./absent"], "neither a folder nor"),
        (["--embedder", "/"], "must hold tokenizer.json"),
        (["--server", "/no/such/server"], "is not a program"),
    ],
)
def test_names_what_is_wrong_and_writes_no_configuration(agent, tmp_path, flags, complaint):
    assert complaint in agent("init", tmp_path, *flags, status=1).stderr
    assert not (tmp_path / "agent.toml").exists()


def test_refuses_a_model_whose_header_is_cut_or_damaged(agent, tmp_path):
    whole, model = gguf(), tmp_path / "model.gguf"
    cut = [whole[:length] for length in range(0, len(whole), 23)]
    for contents in [
        *cut,
        b"<html>" * 9,
        whole[:24] + b"\xff" * 8,
        whole.replace(b"\x09\0\0\0\x06", b"\x09\0\0\0\x63"),
    ]:
        model.write_bytes(contents)
        assert "is not a GGUF model" in agent("init", tmp_path, "--model", model, status=1).stderr
