"""The agent starts its model's server, starts it again, and never leaves it behind."""

import json
import sys

from agent_harness import eventually
from real_parts import free_port, listens

# It loads for a while, and then behaves as the next word in the file `lives` says.
SERVER = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

life, *later = Path("lives").read_text().split()
Path("lives").write_text(" ".join(later))
loading = [503, 503]

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if not loading and life != "answer":
            Path("asked").touch()
            os._exit(1) if life == "crash" else time.sleep(600)
        self.send_response(loading.pop() if loading else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "awake"}}]}).encode())

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def configure(folder, lives):
    port = free_port()
    (folder / "lives").write_text(lives)
    command = json.dumps([sys.executable, "-c", SERVER, str(port)])
    text = f'state = "state"\n[model]\nurl = "http://127.0.0.1:{port}"\nname = "small"\ncommand = {command}'
    (folder / "agent.toml").write_text(text)
    return folder / "agent.toml", port


def test_a_server_that_crashes_is_started_again_and_ended_with_the_run(agent, tmp_path):
    config, port = configure(tmp_path, "crash answer")
    assert agent("run", config, "hello").stdout.strip() == "awake"
    assert (tmp_path / "asked").exists()
    assert not listens(port)


def test_the_server_dies_with_a_killed_agent(agent, tmp_path):
    config, port = configure(tmp_path, "hang answer")
    running = agent.start("run", config, "hello")
    eventually((tmp_path / "asked").exists)
    running.kill()
    eventually(lambda: not listens(port))
    assert agent("resume", "--state", tmp_path / "state").stdout.strip() == "awake"
