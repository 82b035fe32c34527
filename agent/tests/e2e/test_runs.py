"""The commands, the strategies and delegation."""

import contextlib
import json
import shlex
import shutil
import signal

import ledger_server
import pytest
from agent_harness import GAVE_UP, IMPATIENT, IN_DOUBT, WAITING, eventually
from real_parts import free_port
from scripted_model import (
    BackgroundServer,
    JsonHandler,
    ScriptedModel,
    call,
    refuse,
    results,
    say,
    together,
    tool_names,
)


def test_a_run_needs_no_file_and_resume_needs_only_the_state(agent, model, ledger, tmp_path):
    state = tmp_path / "other state"
    model.script(call("add", a=2, b=3), refuse(401, "the key has lapsed"), call("append", text="5"), say("It is 5."))
    flags = ["--state", state, "--model-url", model.url, "--mcp", shlex.join(ledger.command)]
    assert "the key has lapsed" in agent("run", *flags, "add 2 and 3", status=1).stderr
    assert agent.json("ls", "--state", state)[0]["status"] == "failed"

    assert agent("resume", "--state", state, cwd="/").stdout == "It is 5.\n"
    assert results(model.requests[-1]) == ["5", "wrote 5"]
    assert agent("resume", "--state", state).stdout == "It is 5.\n"
    assert (len(model.requests), ledger.texts()) == (4, ["5"])


@pytest.mark.parametrize("ending", ["", "/", "/v1/", "/v1/chat/completions"])
def test_the_model_url_is_taken_as_people_paste_it(agent, model, ending):
    model.script(say("hello"))
    assert agent("run", "--model-url", model.origin + ending, "-", input="greet\n").stdout == "hello\n"


@pytest.mark.parametrize("task", ["status", "[a, b]", "Grüße", "-5 degrees"])
def test_a_task_is_only_text(agent, model, task):
    model.script(lambda request: say(request["messages"][0]["content"]))
    assert agent("run", "--model-url", model.url, task).stdout == task + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_task_on_standard_input_is_read_as_it_was_saved(agent, model, encoding):
    model.script(say("ok"))
    done = agent("run", "--model-url", model.url, "-", input="Grüße\r\naus Köln".encode(encoding), text=False)
    assert model.requests[0]["messages"][0]["content"] == "Grüße\naus Köln"
    assert (b"is not UTF-8" in done.stderr) == (encoding == "cp1252")


@pytest.mark.parametrize("stream", [True, False])
def test_calls_are_logged_first_and_their_ids_are_their_keys(agent, model, ledger, configure, stream):
    model.script(together(call("append", text="a"), call("append", text="b")), say("both"))
    report = agent.json("run", configure(model={"stream": stream}, agent={"instructions": "Be brief."}), "write")
    assert (report["status"], report["answer"], report["steps"]) == ("done", "both", 2)
    kinds = [record["kind"] for record in agent.log()]
    assert kinds == ["started", "configured", "decided", "calling", "result", "calling", "result", "answered"]
    assert [entry["key"] for entry in ledger.entries()] == [each["id"] for each in agent.log(kind="calling")]
    assert len({entry["key"] for entry in ledger.entries()}) == 2
    assert model.requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_named_run_happens_once_and_its_keys_differ_between_stores(agent, model, ledger, configure, tmp_path):
    model.script(lambda request: say("ok") if results(request) else call("append", text="x"))
    for state in "one", "one", "two":
        agent("run", configure(), "write", "--id", "nightly", "--state", tmp_path / state)
    assert len({entry["key"] for entry in ledger.entries()}) == len(ledger.entries()) == 2
    assert "another task" in agent("run", configure(), "other", "--id", "nightly", "--state", "one", status=1).stderr


def test_ls_log_and_status_describe_runs(agent, model, configure):
    model.script(call("echo", text="\x1b[2Jred"), say("first"), say("second"))
    first = agent.json("run", configure(), "task\none")["run"]
    agent("run", configure(), "task two")
    assert [(run["status"], run["task"]) for run in agent.json("ls")] == [("done", "task one"), ("done", "task two")]
    assert first in agent("ls", configure()).stdout
    shown = agent("log", first[:8]).stdout
    assert "red" in shown
    assert "\x1b" not in shown
    assert agent.json("status", "--verify")["runs"] == {"done": 2}
    assert agent.json("status", first)["answer"] == "first"
    assert 'no run "zzz"' in agent("log", "zzz", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "a task"], 2, "--model-url"),
        (["run", "agent.toml"], 2, "give a task"),
        (["run", "--config", "agent.toml", "count", "parts"], 2, "in quotes"),
        (["run", "count", "parts"], 2, "in quotes"),
        (["run", "absent.toml", "a task"], 1, "absent.toml"),
        (["run", "agent.toml", " "], 1, "the task is empty"),
        (["run", "agent.toml", "a task", "--model-url", "localhost:80"], 1, "model.url"),
        (["run", "agent.toml", "a task", "--id", "a/b"], 1, "a run's id"),
        (["resume", "--state", "nowhere"], 1, "nowhere"),
        (["fork", "x"], 2, "--at"),
    ],
)
def test_mistakes_are_named(agent, configure, arguments, status, message):
    configure()
    assert message in agent(*arguments, status=status).stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"url": "http://outside.invalid/v1"}},
        {"fallback_model": [{"url": "http://outside.invalid/v1"}]},
        {"embedder": {"url": "http://outside.invalid/v1"}},
        {"mcp": [{"url": "http://outside.invalid/mcp"}]},
        {"a2a": [{"name": "peer", "url": "http://outside.invalid"}]},
        {"sandbox": {"url": "http://outside.invalid"}},
        {"outbox": {"url": "http://outside.invalid"}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_is_outside_the_boundary_is_refused_by_name_before_the_run_starts(agent, model, configure, settings):
    message = agent("run", configure(boundary={"allow": ["*.plant.invalid"]}, **settings), "task", status=1).stderr
    assert "outside.invalid" in message
    assert "boundary" in message
    assert (model.requests, agent.json("ls")) == ([], [])


def test_fork_rewinds_the_conversation_and_leaves_the_origin(agent, model, ledger, configure):
    model.script(call("append", text="a"), call("append", text="b"), say("ab"), call("append", text="c"), say("ac"))
    origin = agent.json("run", configure(), "write")["run"]
    before = agent.log(origin)
    fork = agent("fork", origin, "--at", 1, "-m", "write c instead").stdout.strip()
    assert agent.json("resume") | {"tokens": 0} == {
        "run": fork, "status": "done", "answer": "ac", "fallback": False, "steps": 3, "tokens": 0,
    }  # fmt: skip
    assert results(model.requests[-1]) == ["wrote a", "wrote c"]
    assert model.requests[-2]["messages"][-1] == {"role": "user", "content": "write c instead"}
    assert len({entry["key"] for entry in ledger.entries()}) == len(ledger.entries()) == 3
    assert agent.log(origin) == before
    assert "has steps 0 to 3" in agent("fork", origin, "--at", 4, status=1).stderr
    assert "is its answer" in agent("fork", origin, "--at", 3, status=1).stderr

    model.script(say("yes"))
    agent("fork", fork, "--at", 3, "-m", "sure?")
    assert agent("resume").stdout == "yes\n"
    assert [message["content"] for message in model.requests[-1]["messages"][-2:]] == ["ac", "sure?"]


def test_a_run_moves_with_its_folder(agent, model, ledger, tmp_path):
    (old := tmp_path / "old").mkdir()
    shutil.copy(ledger.command[2], old)
    tools = [{"command": [ledger.command[0], "ledger_server.py", "here.jsonl"]}]
    shutil.move(agent.configure(state="state", model={"url": model.url}, mcp=tools), old)
    model.script(refuse(400, "not now"), call("append", text="x"), say("ok"))
    agent("run", old / "agent.toml", "write", status=1)
    new = old.rename(tmp_path / "new")
    agent("resume", "--state", new / "state")
    assert (new / "here.jsonl").exists()


def test_plan_and_execute_plans_again_after_a_setback(agent, model, ledger, configure):
    model.script(
        say('{"steps": ["try the door", "go in"]}'), call("fail", text="locked"), say("It is locked."),
        refuse(400, "stop here"),
        say("1. use the key\n2. go in"), call("append", text="key"), say("Open."), say("Inside."), say("I am in."),
    )  # fmt: skip
    agent("run", configure(agent={"strategy": "plan"}), "enter", status=1)
    assert agent("resume").stdout == "I am in.\n"
    assert [plan["items"] for plan in agent.log(kind="planned")] == [
        ["try the door", "go in"],
        ["use the key", "go in"],
    ]
    assert tool_names(model.requests[0]) == []
    assert "Do only step 2 now: use the key" in model.requests[5]["messages"][-1]["content"]
    assert ledger.texts() == ["key"]


def test_a_router_hands_on_the_task_word_for_word(agent, model, configure):
    agents = {"sums": {"description": "Does sums.", "tools": ["add"]}, "notes": {"instructions": "Take notes."}}
    config = configure(agent={"strategy": "router", "delegates": ["sums", "notes"]}, agents=agents)
    model.script(say("I can do it"), call("sums", task="garbled"), call("add", a=1, b=2), say("3"))
    assert agent("run", config, "What is 1 + 2?").stdout == "3\n"
    assert [tool_names(request) for request in model.requests] == [["sums", "notes"]] * 2 + [["add"]] * 2
    assert model.requests[2]["messages"] == [{"role": "user", "content": "What is 1 + 2?"}]


def test_a_call_in_doubt_deep_in_a_hierarchy_is_settled_from_the_top(agent, model, ledger, configure):
    agents = {"foreman": {"delegates": ["clerk"], "tools": []}, "clerk": {}}
    model.script(call("foreman", task="see to it"), call("clerk", task="write"), call("append", text="x", die=True))
    report = agent.json("run", configure(agent={"delegates": ["foreman"]}, agents=agents), "job", status=IN_DOUBT)
    assert report["call_in_doubt"]["id"] == ledger.entries()[0]["key"]
    agent("resume", status=IN_DOUBT)

    model.script(say("written"), say("seen to"), say("all done"))
    assert agent("resume", "--settle", "done").stdout == "all done\n"
    assert (results(model.requests[-1]), ledger.texts()) == (["seen to"], ["x"])
    assert [run["status"] for run in agent.json("ls", "--all")] == ["done"] * 3
    assert len(agent.json("ls")) == 1


def test_a_delegate_that_gives_up_is_an_error_to_its_caller(agent, model, configure):
    model.script(call("clerk", task="count"), call("echo", text="1"), say("The clerk could not."))
    agent("run", configure(agent={"delegates": ["clerk"]}, agents={"clerk": {"budget": {"steps": 1}}}), "job")
    assert "gave up: its budget of 1 steps" in results(model.requests[-1])[0]


def test_a_router_does_not_pass_off_a_fallback_as_an_answer(agent, model, configure):
    model.script(call("clerk", task="count"), say(""))
    agents = {"clerk": {"help": {"repairs": 0, "fallback": "Ask a person."}}}
    report = agent.json("run", configure(agent={"strategy": "router", "delegates": ["clerk"]}, agents=agents), "job")
    assert (report["answer"], report["fallback"]) == ("Ask a person.", True)


def test_a_command_given_as_a_flag_has_the_shell_s_environment(agent, model, ledger):
    model.script(call("append", text="x"), say("ok"))
    command = shlex.join(ledger.command[:-1]) + ' "$LEDGER"'
    agent("run", "--model-url", model.url, "--mcp", command, "write", env={"LEDGER": str(ledger.file)})
    assert ledger.texts() == ["x"]


def test_a_spent_budget_stops_a_run_until_it_is_raised(agent, model, configure):
    model.script(call("echo", text="1"), call("echo", text="2"), say("done"))
    assert "budget of 2 steps" in agent("run", configure(budget={"steps": 2}), "job", status=GAVE_UP).stderr
    agent("resume", status=GAVE_UP)
    assert agent("resume", "--max-steps", 3).stdout == "done\n"


def test_a_local_model_stands_in_and_a_run_with_none_waits(agent, model, configure):
    local = ScriptedModel()
    model.script(lambda request: refuse(503, "overloaded"))
    local.script(call("echo", text="a"), *[refuse(503, "loading")] * 1000)
    config = configure(fallback_model=[{"url": local.url}], link=IMPATIENT | {"failures_to_offline": 1})
    assert "overloaded" in agent("run", config, "job", status=WAITING).stderr
    assert agent.log(kind="decided")[0]["by"] == "fallback_model:1"
    assert {link["name"]: link["state"] for link in agent.json("status")["links"]}["model"] == "offline"
    model.script(say("back"))
    assert agent("resume").stdout == "back\n"
    local.close()


def test_a_signal_lets_the_call_finish_and_a_live_run_has_one_driver(agent, model, ledger, configure):
    model.script(call("append", text="x", gate=True), say("ok"))
    process = agent.start("run", configure(), "write")
    eventually(ledger.entries)
    assert agent.json("ls")[0]["status"] == "running"
    agent("resume", status=1)
    process.send_signal(signal.SIGTERM)
    assert any("stopping" in line for line in process.stderr)
    ledger.open_gate()
    process.communicate()
    assert process.returncode == 130
    assert (agent("resume").stdout, ledger.texts()) == ("ok\n", ["x"])


def test_status_names_the_call_that_a_crash_cut_off(agent, model, ledger, configure):
    model.script(call("append", text="x", gate=True))
    process = agent.start("run", configure(), "write")
    key = eventually(ledger.entries)[0]["key"]
    assert agent.json("status")["cut_off"] == []
    process.kill()
    process.communicate()
    assert [(each["tool"], each["id"]) for each in agent.json("status")["cut_off"]] == [("append", key)]
    assert key in agent("status").stdout


def test_the_prompt_stays_inside_the_context_and_a_long_result_can_be_read_on(agent, model, configure):
    steps = [call("echo", text=f"note {number} " + "word " * 30) for number in range(40)]

    def read_on(request):
        note = results(request)[-1].split("with record ")[1].split()
        return call("read_result", record=int(note[0]), offset=200_000)

    model.script(*steps, call("lines", count=20_000), read_on, say("done"))
    agent("run", configure(model={"context_tokens": 2048}), "the task itself")
    for request in model.requests:
        assert len(json.dumps([request["messages"], request["tools"]])) / 4 < 2048 - 512
        assert request["messages"][0]["content"].startswith("the task itself")
    assert "earlier steps are done" in model.requests[-1]["messages"][0]["content"]
    whole = agent.log(kind="result")[40]["content"]
    assert whole.count("\n") == 20_000
    assert results(model.requests[-1])[-1].startswith(whole[200_000:200_500])


def test_a_context_smaller_than_declared_is_found_out(agent, model, configure):
    def reply(request):
        if len(json.dumps(request["messages"])) > 4000:
            return refuse(400, "the request exceeds the available context size", type="exceed_context_size_error")
        return say("done") if results(request) else call("lines", count=1000)

    model.script(reply)
    assert "smaller than context_tokens" in agent("run", configure(), "read").stderr


class WordEmbeddings(JsonHandler):
    def do_POST(self):
        vectors = [[0.1, *(word in text for word in ("pump", "gate"))] for text in self.read_json()["input"]]
        self.send(200, {"data": [{"embedding": list(map(float, vector))} for vector in vectors]})


def test_a_run_remembers_and_later_runs_are_reminded(agent, model, configure):
    with contextlib.closing(BackgroundServer(WordEmbeddings, port=free_port())) as embedder:
        model.script(call("remember", text="the pump is blue"), call("remember", text="the gate is red"), say("ok"))
        agent("run", configure(embedder={"url": embedder.origin, "name": "words"}), "take notes")
        assert "the gate is red" in agent("recall", "gate", "-k", 1).stdout

        model.script(call("recall", query="gate"), say("ok"))
        agent("run", "--model-url", model.url, "what of the pump?")
        assert "\n- the pump is blue\n- the gate is red" in model.requests[-1]["messages"][0]["content"]
        assert results(model.requests[-1])[0].startswith("- the gate is red")

    model.script(say("ok"))
    assert "without long-term memory" in agent("run", "--model-url", model.url, "and now?").stderr


def test_with_the_link_down_an_update_is_kept_and_a_far_tool_can_be_skipped(agent, model, configure, ledger):
    class FarTools(JsonHandler):
        def do_POST(self):
            request = self.read_json()
            self.send(*((200, ledger_server.answer(str(ledger.file), request)) if "id" in request else (202, "")))

    with contextlib.closing(BackgroundServer(FarTools, port=free_port())) as far:
        model.script(say("ok"))
        agent("run", configure(mcp=[{"url": far.origin}]), "learn the tools")

    outbox = {"url": far.origin, "tool": True, "linger": 0}
    config = configure(mcp=[{"url": far.origin}], outbox=outbox, link=IMPATIENT | {"skip_unreachable_tools": True})
    model.script(call("append", text="x"), call("send_update", text="cut off"), say("reported"))
    assert "wait in the outbox" in agent("run", config, "write").stderr
    assert "cannot be reached" in results(model.requests[-1])[0]
    assert (ledger.texts(), agent.json("status")["outbox"]["critical"]) == ([], 2)
