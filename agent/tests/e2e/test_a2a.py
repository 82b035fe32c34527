"""The agent as an A2A client and as a server, with the official SDK on the other side."""

import asyncio
import re
import threading

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_artifact_text, new_text_message
from a2a.types import (
    CancelTaskRequest,
    GetTaskRequest,
    ListTasksRequest,
    Role,
    SendMessageConfiguration,
    SendMessageRequest,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError
from agent_harness import IN_DOUBT, QUICK_LINKS, Agent, eventually
from peers import KEY, Served, running_peer
from real_parts import free_port
from scripted_model import ScriptedModel, call, results, say, together


def test_the_client_follows_tasks_over_both_bindings(agent, model, configure):
    def answer_the_question(request):
        return call("stores", task="blue", reply_to=re.search(r'reply_to = "(.*)"', results(request)[-1])[1])

    with running_peer("a2a_peer.py") as url:
        for path in "/rpc", "/rest/.well-known/agent-card.json":
            asks = [call("stores", task=task) for task in ("greet", "count", "fail", "ask")]
            model.script(together(*asks), answer_the_question, say("done"))
            agent("run", configure(mcp=[], a2a=[{"name": "stores", "url": url + path}]), "ask the stores")
            greeting, count, failure, question, answer = results(model.requests[-1])
            assert greeting == "hello " + agent.log(kind="calling")[0]["id"]
            assert count == 'did count\n{"ok":true}'
            assert "the task failed: no stock" in failure
            assert "Which colour?" in question
            assert answer.startswith("did blue")
        assert model.requests[-1]["tools"][0]["function"]["description"] == "Knows the stores.\n- count: Counts parts."

        model.script(call("stores", task="die"))
        config = configure(mcp=[], a2a=[{"name": "stores", "url": url + "/rpc", "timeout": 2}])
        assert agent.json("run", config, "ask the stores", status=IN_DOUBT)["call_in_doubt"]["tool"] == "stores"


def with_client(served, scenario, streaming=False):
    async def run():
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False) as http:
            return await scenario(await create_client(served.url, ClientConfig(streaming=streaming, httpx_client=http)))

    return asyncio.run(run())


def asking(text, wait=True, **fields):
    message = new_text_message(text, role=Role.ROLE_USER, **fields)
    return SendMessageRequest(message=message, configuration=SendMessageConfiguration(return_immediately=not wait))


async def task_of(client, request):
    [event] = [event async for event in client.send_message(request)]
    return event.task


def echo(request):
    return say("heard " + request["messages"][-1]["content"])


def test_the_server_runs_a_message_once_and_remembers_its_conversation(agent, model, configure):
    model.script(echo)
    served = Served(agent, configure(mcp=[]))

    async def scenario(client):
        request = asking("one")
        first = await task_of(client, request)
        assert first.status.state == TaskState.TASK_STATE_COMPLETED
        assert get_artifact_text(first.artifacts[0]) == "heard one"
        assert await task_of(client, request) == first == await client.get_task(GetTaskRequest(id=first.id))
        assert len(model.requests) == 1

        second = await task_of(client, asking("two", context_id=first.context_id))
        assert get_artifact_text(second.artifacts[0]).endswith("User: one\nYou: heard one\n\ntwo")
        third = await task_of(client, asking("three"))
        page = await client.list_tasks(ListTasksRequest(page_size=2))
        rest = await client.list_tasks(ListTasksRequest(page_size=2, page_token=page.next_page_token))
        assert [task.id for task in [*page.tasks, *rest.tasks]] == [third.id, second.id, first.id]
        assert (page.total_size, rest.next_page_token) == (3, "")
        assert (await client.list_tasks(ListTasksRequest(context_id=first.context_id))).total_size == 2
        assert not (await client.list_tasks(ListTasksRequest(status=TaskState.TASK_STATE_FAILED))).tasks
        with pytest.raises(TaskNotCancelableError):
            await client.cancel_task(CancelTaskRequest(id=first.id))
        with pytest.raises(TaskNotFoundError):
            await client.get_task(GetTaskRequest(id="other"))

    with_client(served, scenario)
    served.stop()


def test_the_server_streams_and_cancels(agent, model, configure):
    gate = threading.Event()
    model.script(lambda request: gate.wait(120) and echo(request))
    served = Served(agent, configure(mcp=[]))

    async def scenario(client):
        stream = client.send_message(asking("one"))
        task = (await anext(stream)).task
        assert (await client.cancel_task(CancelTaskRequest(id=task.id))).status.state == TaskState.TASK_STATE_CANCELED
        assert [event async for event in stream][-1].status_update.status.state == TaskState.TASK_STATE_CANCELED

        stream = client.send_message(asking("two"))
        watcher = client.subscribe(SubscribeToTaskRequest(id=(await anext(stream)).task.id))
        await anext(watcher)
        gate.set()
        for events in stream, watcher:
            *_, artifact, status = [event async for event in events]
            assert get_artifact_text(artifact.artifact_update.artifact) == "heard two"
            assert status.status_update.status.state == TaskState.TASK_STATE_COMPLETED

    with_client(served, scenario, streaming=True)
    served.stop()


@pytest.fixture
def caller(tmp_path):
    """A second agent with a model of its own, which hands its task to the served one."""
    (tmp_path / "caller").mkdir()
    agent, model = Agent(tmp_path / "caller"), ScriptedModel()
    model.script(call("plant", task="note it"), lambda request: say(results(request)[0]))

    def start(served, key=KEY):
        plant = {"name": "plant", "url": served.url, "api_key_env": "KEY", "idempotent": True}
        config = agent.configure(model={"url": model.url}, link=QUICK_LINKS, a2a=[plant])
        return agent.start("run", config, "pass it on", "--id", "call", env={"KEY": key})

    yield start
    agent.close()
    model.close()


def test_a_task_outlives_its_server_and_its_caller(agent, model, configure, ledger, caller):
    gate = threading.Event()
    model.script(lambda request: gate.wait(120) and say("noted") if results(request) else call("append", text="once"))
    served = Served(agent, configure(), port=free_port())
    assert "refused the key" in caller(served, key="wrong").communicate()[1]
    first = caller(served)
    eventually(lambda: len(model.requests) == 2)
    first.kill()
    first.communicate()
    served.kill()
    gate.set()

    served = Served(agent, configure(), port=served.port)
    eventually(lambda: len(model.requests) == 3)  # unasked
    assert caller(served).communicate()[0] == "noted\n"
    assert ledger.texts() == ["once"]
    served.stop()


def test_a_served_call_in_doubt_is_for_the_operator_to_settle(agent, model, configure, ledger, caller):
    model.script(call("append", text="once", die=True), say("noted"))
    served = Served(agent, configure())
    first = caller(served)
    assert "operator must settle" in first.communicate()[1]
    assert first.returncode == IN_DOUBT
    agent("resume", "--settle", "done")
    assert caller(served).communicate()[0] == "noted\n"
    assert ledger.texts() == ["once"]
    served.stop()


def test_the_server_names_what_is_wrong_with_a_call(agent, configure):
    served = Served(agent, configure(mcp=[]))

    def code(method, version="1.0", **parameters):
        body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": parameters}
        return served.request("/a2a", body, headers={"A2A-Version": version})[1]["error"]["code"]

    assert code("Dance") == -32601
    assert code("message/send") == code("GetTask", version="0.3") == -32009
    assert code("CreateTaskPushNotificationConfig") == -32003
    assert code("SendMessage", message={"messageId": "1", "parts": [{"raw": "AA=="}]}) == -32005
    assert code("SendMessage", message={"messageId": "1", "taskId": "other"}) == -32001
    for message in None, 3, [], {"messageId": 1}, {"messageId": "1", "parts": [{"text": " "}]}:
        assert code("SendStreamingMessage", message=message) == -32602
    assert code("ListTasks", pageSize=-1) == code("ListTasks", statusTimestampAfter="noon") == code("GetTask") == -32602
    for body, expected in (b"{", -32700), (b"[" * 10000, -32700), (b'"\xff"', -32700), (b"[]", -32600):
        assert served.request("/a2a", body)[1]["error"]["code"] == expected
    assert served.request("/a2a", {}, key="wrong")[0] == 401
    served.stop()
