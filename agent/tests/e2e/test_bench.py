"""`tercet bench agent`, at a small size."""

import json
import shutil

import pytest
from agent_harness import PROGRAM
from real_parts import model_file

from tercet import native
from tercet.bench import AGENT_ROWS, agent
from tercet.cli import main

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="tercet-agent is not built")


def test_every_row_gives_its_figures(capsys, monkeypatch):
    monkeypatch.setattr(native, "program", lambda _: PROGRAM)
    sizes = ["--steps", "200", "--rounds", "1", "--memories", "100", "--peers", shutil.which("false")]
    assert main(["bench", "agent", *sizes, "--embedder", str(model_file("embedder")), "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert set(AGENT_ROWS) < set(report)
    assert "cannot import langgraph" in printed.err

    ours = report["step"]["systems"]["tercet"]
    assert ours["durable_commits"] == 2
    assert ours["syncs"] is None or 2 <= ours["syncs"] < 2.1
    early, late = (row["store_bytes"] for row in report["growth"]["rows"])
    assert early < late <= 2 * early
    assert report["recall"]["recall_at_10"] == 1  # so few are searched exhaustively
    assert "recall@10 1.000" in "\n".join(agent.render(report))
