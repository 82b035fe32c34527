"""An OpenAI-compatible server that says what a test tells it to, and is as strict as real ones about requests."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def say(text, finish="stop"):
    return {"content": text, "calls": [], "finish": finish}


def call(name, arguments=None, /, **named):
    """`arguments` may be a string, which is sent as it is."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or named)
    return {"content": None, "calls": [{"name": name, "arguments": text}], "finish": "tool_calls"}


def together(*replies):
    return {**replies[0], "calls": [each for reply in replies for each in reply["calls"]]}


def refuse(status, message, **fields):
    return {"status": status, "error": {"message": message, "code": status, **fields}}


def results(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def tool_names(request):
    return [tool["function"]["name"] for tool in request.get("tools", [])]


def check_conversation(messages):
    awaited = []
    for message in messages:
        if message["role"] == "tool":
            assert awaited, "a result without its call"
            assert message["tool_call_id"] == awaited.pop(0), "a result out of turn"
        else:
            assert not awaited, "a call without its result"
            awaited = [each["id"] for each in message.get("tool_calls", [])]
            for each in message.get("tool_calls", []):
                json.loads(each["function"]["arguments"])
    assert not awaited, "a call without its result"
    assert messages[-1]["role"] != "assistant", "nothing to reply to"


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def deltas(reply):
    for piece in halves(reply["content"] or ""):
        yield {"content": piece}, None
    for index, each in enumerate(reply["calls"]):
        first, second = halves(each["arguments"])
        opening = {"id": f"call_{index}", "type": "function", "function": {"name": each["name"], "arguments": first}}
        yield {"tool_calls": [{"index": index, **opening}]}, None
        yield {"tool_calls": [{"index": index, "function": {"arguments": second}}]}, None
    yield {}, reply["finish"]


class JsonHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(OSError):  # the client was killed, or its link cut
            super().handle()

    def read_json(self):
        size = int(self.headers["Content-Length"])
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionResetError
        return json.loads(body)

    def send(self, status, body, kind="application/json"):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


class ChatHandler(JsonHandler):
    def do_GET(self):
        self.send(200, {"object": "list", "data": [{"id": "scripted", "object": "model"}]})

    def do_POST(self):
        request = self.read_json()
        try:
            assert self.path == "/v1/chat/completions", self.path
            check_conversation(request["messages"])
            reply = self.server.owner.reply_to(request)
        except (AssertionError, ValueError) as error:
            reply = refuse(400, f"the scripted model: {error}")
        if "error" in reply:
            self.send(reply["status"], {"error": reply["error"]})
        elif request.get("stream"):
            chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in deltas(reply)]
            self.send(
                200, "".join(f"data: {text}\n\n" for text in [*map(json.dumps, chunks), "[DONE]"]), "text/event-stream"
            )
        else:
            calls = [{"id": f"call_{n}", "type": "function", "function": each} for n, each in enumerate(reply["calls"])]
            message = {"role": "assistant", "content": reply["content"], "tool_calls": calls}
            self.send(200, {"choices": [{"index": 0, "message": message, "finish_reason": reply["finish"]}]})


class BackgroundServer:
    def __init__(self, handler, host="127.0.0.1", port=0):
        self.server = ThreadingHTTPServer((host, port), handler)
        self.server.owner = self
        self.origin = f"http://{host}:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class ScriptedModel(BackgroundServer):
    def __init__(self, host="127.0.0.1"):
        super().__init__(ChatHandler, host)
        self.url = self.origin + "/v1"
        self.requests = []
        self.script()

    def script(self, *replies):
        """Replies in order, as arguments or one list, or one function from a request to its reply."""
        self.function = replies[0] if len(replies) == 1 and callable(replies[0]) else None
        self.replies = list(replies[0] if len(replies) == 1 and isinstance(replies[0], list) else replies)

    def reply_to(self, request):
        self.requests.append(request)
        if self.function:
            return self.function(request)
        assert self.replies, "its script has ended"
        reply = self.replies.pop(0)
        return reply(request) if callable(reply) else reply
