"""`tercet bench agent`: the speed and quality of recall, and the runtime's memory, with the real embedder."""

import contextlib
import http.server
import json
import random
import re
import sqlite3
import statistics
import subprocess
import sysconfig
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tercet.bench.agent_steps import output_of

_NEIGHBOURS = 10
_TOOL_STEPS = 100
_PROSE = re.compile(r"^\s*(?:#+ )?((?:[A-Za-z][a-z']*[,.;:]? ){6,}[A-Za-z]+[,.;:]?)$", re.MULTILINE)


def sentences(count: int) -> list[str]:
    """Different lines of English from the comments and docstrings of this Python and its packages."""
    found: dict[str, str] = {}
    for root in (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")):
        for file in sorted(Path(root).rglob("*.py")):
            if "site-packages" not in file.relative_to(root).parts:
                found |= {line.lower(): line for line in _PROSE.findall(file.read_text("utf-8", "replace"))}
            if len(found) >= count:
                return random.Random(0).sample(sorted(found.values()), count)
    raise ValueError(
        f"this Python's source has {len(found):,} lines of prose, and {count:,} are needed; lower --memories"
    )


def _peak_mib(command: Sequence[str | Path]) -> float:
    """The kernel's high-water mark. The figure from wait4 would start at this process's own."""
    peak = 0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if mark := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(mark[1])
            time.sleep(0.005)
    if process.returncode != 0:
        raise OSError(f"`tercet agent {command[1]}` failed")
    return peak / 1024


def _remember(program: Path, state: Path, embedder: Path, texts: Sequence[str]) -> list[str | Path]:
    state.mkdir(parents=True, exist_ok=True)
    file = state / "memories.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return [program, "remember", "--state", state, "--embedder", embedder, file]


def _stored_vectors(state: Path) -> dict[str, Any]:
    (index,) = state.glob("memory/*/index.db")
    with contextlib.closing(sqlite3.connect(index)) as database:
        return {
            text: np.frombuffer(vector, np.float32)
            for text, vector in database.execute("SELECT text, vector FROM passages")
        }


def recall(program: Path, folder: Path, embedder: Path, memories: int, queries: int) -> dict[str, Any]:
    texts = sentences(memories + queries)
    known, asked = texts[:memories], texts[memories:]
    start = time.perf_counter()
    _peak_mib(_remember(program, folder / "known", embedder, known))
    adding = time.perf_counter() - start
    output_of(_remember(program, folder / "asked", embedder, asked))  # only to read the queries' vectors

    command: list[str | Path] = [program, "recall", "--state", folder / "known", "--json", "-k", str(_NEIGHBOURS), "-"]
    start = time.perf_counter()
    output_of(command, asked[0])
    first = time.perf_counter() - start
    answers = [json.loads(line) for line in output_of(command, "\n".join([asked[0], *asked])).splitlines()][1:]

    stored, query_vectors = _stored_vectors(folder / "known"), _stored_vectors(folder / "asked")
    matrix = np.stack([stored[text] for text in known])
    hits = 0
    for answer in answers:
        exact = np.argsort(matrix @ query_vectors[answer["query"]])[-_NEIGHBOURS:]
        hits += len({known[row] for row in exact} & {passage["text"] for passage in answer["passages"]})
    times = [answer["search_ms"] for answer in answers]
    return {
        "memories": memories,
        "queries": queries,
        "dimensions": matrix.shape[1],
        "recall_at_10": hits / (_NEIGHBOURS * queries),
        "median_ms": statistics.median(times),
        "p99_ms": float(np.percentile(times, 99)),
        "embedding_ms": statistics.median(answer["embedding_ms"] for answer in answers),
        "command_s": first,
        "adding_s": adding,
    }


@contextlib.contextmanager
def _model_that_recalls(texts: Sequence[str]) -> Iterator[str]:
    """Stands in for a model server: it has the agent recall and remember in turns, and then answers."""
    replies: list[dict[str, Any]] = [{"content": "done"}]
    for number, text in enumerate(texts):
        name, argument = ("recall", "query") if number % 2 else ("remember", "text")
        function = {"name": name, "arguments": json.dumps({argument: text})}
        replies.append({"tool_calls": [{"id": "0", "type": "function", "function": function}]})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            body = json.dumps({"choices": [{"message": replies.pop(), "finish_reason": "stop"}]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def footprint(program: Path, folder: Path, embedder: Path, memories: int) -> dict[str, Any]:
    texts = sentences(memories + _TOOL_STEPS)
    state = folder / "footprint"
    adding = _peak_mib(_remember(program, state, embedder, texts[:memories]))
    config = state / "agent.toml"
    with _model_that_recalls(texts[memories:]) as url:
        config.write_text(
            f'state = "."\nmodel = {{ url = "{url}", name = "scripted" }}\nbudget.steps = {2 * _TOOL_STEPS}\n'
            f"embedder.path = {json.dumps(str(embedder), ensure_ascii=False)}\n"
        )
        # The longest task that is embedded whole makes the embedder's largest buffers.
        running = _peak_mib([program, "run", "--quiet", config, " ".join(texts[:60])])
    held = len(_stored_vectors(state))
    if held != memories + _TOOL_STEPS // 2:
        raise OSError(f"the measured run left {held:,} memories, so its tools did not run")
    return {"memories": memories, "steps": _TOOL_STEPS, "run_mib": running, "remember_mib": adding}
