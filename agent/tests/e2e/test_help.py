"""Help for small models, with a model that makes their mistakes on cue."""

import json

import pytest
from agent_harness import GAVE_UP
from scripted_model import call, results, say, tool_names


def test_rules_finish_a_task_without_the_model(agent, model, ledger, configure):
    rules = [
        {"task": r"add (?P<a>\d+) and (\d+)", "call": "add", "arguments": {"a": "${a}", "b": "$2"}},
        {"after": "add", "task": "as (?P<name>.*)", "call": "append", "arguments": {"text": "${name}=${result}"}},
        {"name": "finish", "after": "append", "result": "=(.*)", "answer": "The sum is $1, for $$0."},
    ]
    assert agent("run", configure(rule=rules), 'add 20 and 22 as ","die":"${a}').stdout == "The sum is 42, for $0.\n"
    assert (model.requests, ledger.texts()) == ([], ['","die":"${a}=42'])
    assert agent.log(kind="answered")[0]["by"] == "rule finish"


def test_a_rule_that_would_loop_or_misfit_yields_to_the_model(agent, model, configure):
    again = {"call": "echo", "arguments": {"text": "again"}}
    model.script(say("enough"))
    rules = [{"call": "add", "arguments": {"a": "one", "b": 2}}, again, {"after": "echo", **again}]
    remarks = agent("run", configure(rule=rules), "go").stderr
    assert "rule 1 is passed over" in remarks
    assert "rule 3 is passed over: it is in a loop" in remarks
    assert results(model.requests[0]) == ["again"] * 3


@pytest.mark.parametrize(
    "settings", [{"rule": [{"call": "ad"}]}, {"policy": [{"tools": ["ad"]}]}, {"agent": {"tools": ["ad"]}}]
)
def test_a_misspelt_tool_in_the_configuration_is_named(agent, configure, settings):
    assert 'the tool "ad"' in agent("run", configure(**settings), "go", status=1).stderr


def test_a_policy_narrows_the_tools_and_demands_one(agent, model, ledger, configure):
    model.script(say("7"), call("append", text="x"), call("add", a=2, b=3), say("5"))
    assert agent("run", configure(policy=[{"task": "(?i)sum", "tools": ["add"]}]), "Sum 2 and 3").stdout == "5\n"
    assert {tuple(tool_names(request)) for request in model.requests} == {("add",)}
    assert (len(agent.log(kind="rejected")), ledger.texts()) == (2, [])


@pytest.mark.parametrize(
    "slip",
    [
        call("add", a="2", b="3"),
        call("Add", "{'a': 2, b: 3,}"),
        say('<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'),
    ],
)
def test_a_slip_with_one_reading_is_mended_without_asking_again(agent, model, configure, slip):
    model.script(slip, say("5"))
    agent("run", configure(), "add")
    assert results(model.requests[1]) == ["5"]


def test_bad_arguments_never_reach_the_tool_and_repair_is_bounded(agent, model, ledger, configure):
    model.script(call("append", txt="x"), call("append", '{"text": "cut o'), call("append", text="x"), say("ok"))
    agent("run", configure(), "write")
    assert "text" in results(model.requests[1])[0]
    assert (results(model.requests[3]), ledger.texts()) == (["wrote x"], ["x"])

    model.requests.clear()
    model.script(lambda request: call("nothing"))
    assert "There is no tool" in agent("run", configure(help={"repairs": 4}), "write", status=GAVE_UP).stderr
    assert len(model.requests) == 5


def test_a_call_that_was_cut_off_before_its_arguments_is_not_made(agent, model, configure):
    model.script(call("lines", "") | {"finish": "length"}, say("none"))
    agent("run", configure(), "read")
    assert agent.log(kind="calling") == []


def test_a_loop_ends_in_the_fallback_which_says_so(agent, model, configure):
    model.script(lambda request: call("add", a=1, b=len(results(request)) % 2 if "Error" not in str(request) else 0))
    done = agent("run", configure(help={"fallback": "Last: ${result}", "repeats": 2}), "add", "--json")
    assert json.loads(done.stdout)["answer"] == "Last: 2"
    assert json.loads(done.stdout)["fallback"]
    assert "fallback answer" in done.stderr
    assert len(agent.log(kind="result")) == 4


@pytest.mark.parametrize("bad", [say(""), say("It is 1,2", finish="length"), say("It is 1200."), say("About 1,234.0")])
def test_an_answer_that_cannot_be_trusted_is_sent_back(agent, model, configure, bad):
    model.script(call("add", a=1000, b=234), bad, say("It is 1,234."))
    config = configure(help={"grounded": True, "answer_pattern": "^It is"})
    assert agent("run", config, "add").stdout == "It is 1,234.\n"


@pytest.mark.parametrize(("budget", "unit"), [({"tokens": 100}, "tokens"), ({"time": 0.2}, "ms")])
def test_budgets_of_tokens_and_time(agent, model, configure, budget, unit):
    model.script(call("append", text="x", pause=0.25))
    assert f"{unit} is spent" in agent("run", configure(budget=budget), "write", status=GAVE_UP).stderr


def test_with_help_off_the_model_is_taken_at_its_word(agent, model, configure):
    model.script(call("add", a="2", b="3"), call("Add", a=1, b=1), call("add", "{"), say(""))
    agent("run", configure(help={"enabled": False}, rule=[{"answer": "ruled"}]), "add")
    assert results(model.requests[-1]) == [
        "23",
        'Error: there is no tool "Add"',
        "Error: the arguments are not a JSON object",
    ]


def test_a_model_without_tool_calls_is_held_to_a_schema(agent, model, configure):
    model.script(say('{"tool": "add", "arguments": {"a": 2, "b": 3}}'), say('{"answer": "5"}'))
    assert agent("run", configure(model={"constrained": True}, policy=[{"tools": ["add"]}]), "add").stdout == "5\n"
    choices = [request["response_format"]["json_schema"]["schema"]["anyOf"] for request in model.requests]
    assert [[list(choice["properties"]) for choice in each] for each in choices] == [
        [["tool", "arguments"]],
        [["tool", "arguments"], ["answer"]],
    ]
    assert model.requests[1]["messages"][-1] == {"role": "user", "content": "Result of add: 5"}
