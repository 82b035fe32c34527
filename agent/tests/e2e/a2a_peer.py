"""Agents on the official A2A SDK, at /rpc (JSON-RPC) and /rest (HTTP+JSON). A task's first word says what they do."""

import asyncio
import json
import os
import socket

import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette
from starlette.routing import Mount


class Peer(AgentExecutor):
    async def execute(self, context, queue):
        text = context.get_user_input()
        if text == "greet":
            await queue.enqueue_event(new_text_message(f"hello {context.message.message_id}"))
            return
        if not context.current_task:
            await queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(queue, context.task_id, context.context_id)
        await task.start_work()
        await asyncio.sleep(0.1)
        if text == "die":
            os._exit(9)
        elif text == "fail":
            await task.failed(task.new_agent_message([new_text_part("no stock")]))
        elif text == "ask":
            await task.requires_input(task.new_agent_message([new_text_part("Which colour?")]))
        else:
            await task.add_artifact([new_text_part("did ")], artifact_id="words")
            await task.add_artifact([new_text_part(text)], artifact_id="words", append=True)
            await task.add_artifact([new_data_part({"ok": True})])
            await task.complete()

    async def cancel(self, context, queue):
        raise NotImplementedError


def agent_at(base, path, binding):
    card = AgentCard(
        name="stores",
        description="Knows the stores.",
        version="1",
        capabilities=AgentCapabilities(),
        supported_interfaces=[AgentInterface(url=f"{base}{path}/", protocol_binding=binding, protocol_version="1.0")],
        skills=[AgentSkill(id="count", name="count", description="Counts parts.")],
    )
    handler = DefaultRequestHandler(Peer(), InMemoryTaskStore(), card)
    routes = create_jsonrpc_routes(handler, "/") if binding == "JSONRPC" else create_rest_routes(handler)
    return Mount(path, routes=[*create_agent_card_routes(card), *routes])


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(json.dumps({"url": url}), flush=True)
    application = Starlette(routes=[agent_at(url, "/rpc", "JSONRPC"), agent_at(url, "/rest", "HTTP+JSON")])
    uvicorn.Server(uvicorn.Config(application, log_level="critical")).run([listener])
