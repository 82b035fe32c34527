"""These tests run the real program against servers of their own."""

import pytest
from agent_harness import PROGRAM, QUICK_LINKS, Agent, Ledger
from scripted_model import ScriptedModel


@pytest.fixture
def agent(tmp_path):
    if not PROGRAM.exists():
        pytest.skip("tercet-agent is not built")
    runner = Agent(tmp_path)
    yield runner
    runner.close()


@pytest.fixture
def model():
    server = ScriptedModel()
    yield server
    server.close()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


@pytest.fixture
def configure(agent, model, ledger):
    """configure(**settings) writes a configuration with the scripted model and the ledger's tools."""

    def write(**settings):
        tools = [{"name": "ledger", "command": ledger.command, "idempotent": ["deposit"]}]
        tables = {
            "model": {"url": model.url} | settings.pop("model", {}),
            "link": QUICK_LINKS | settings.pop("link", {}),
        }
        return agent.configure(**tables, **{"mcp": tools, **settings})

    return write
