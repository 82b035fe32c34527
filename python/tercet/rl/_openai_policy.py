"""A model behind OpenAI's chat completions API as a policy."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from tercet.rl._episode import TOOL, Episode, Message, Reply, no_reply, out_of_context

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL,
            "description": "Runs a shell command in the task's folder, and returns its output.",
            "parameters": {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
        },
    }
]
_WAITS_S = (0.2, 2, 10, 30)
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_ABOUT_THE_REQUEST = {400, 413, 422}
_CONTEXT_IS_FULL = ("context_length_exceeded", "exceed_context_size", "context length", "maximum model length")


class OpenAIPolicy:
    def __init__(
        self, base_url: str, model: str, *, api_key: str | None = None, parallel: int = 16, **parameters: Any
    ) -> None:
        """`parameters` go into each request, as `temperature=1` or `logprobs=True` do."""
        if not base_url.startswith(("http://", "https://")):
            raise ValueError(f"base_url must look like http://localhost:8000/v1, not {base_url!r}")
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        self._failed = f"the model server at {self._url} failed: "
        key = api_key or os.environ.get("OPENAI_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._request = {"model": model, "tools": _TOOLS, **parameters}
        self._parallel = parallel

    def act(self, episodes: Sequence[Episode]) -> list[Reply]:
        with httpx.Client(headers=self._headers, timeout=600) as http, ThreadPoolExecutor(self._parallel) as threads:
            replies = list(threads.map(lambda episode: self._ask(http, episode), episodes))
        refusals = [reply.failure for reply in replies if reply.failure and reply.failure.startswith(self._failed)]
        if refusals and len(refusals) == len(episodes) and not episodes[0].replies:  # so a parameter is wrong
            raise OSError(refusals[0])
        return replies

    def _ask(self, http: httpx.Client, episode: Episode) -> Reply:
        """A failure of this request alone masks its episode."""
        request = self._request | {"messages": [*map(_sendable, episode.messages)]}
        for wait in (*_WAITS_S, None):
            try:
                response = http.post(self._url, json=request)
            except httpx.HTTPError as error:
                problem = str(error) or type(error).__name__
            else:
                if response.is_success:
                    return self._read(response) or no_reply(episode, "the model server gave up", is_masked=True)
                if any(sign in response.text for sign in _CONTEXT_IS_FULL):
                    return out_of_context(episode)
                problem = f"{response.status_code} {response.text[:500]}"
                if response.status_code in _ABOUT_THE_REQUEST:
                    return no_reply(episode, self._failed + problem, is_masked=True)
                if response.status_code not in _PASSING_STATUSES:
                    break
            time.sleep(wait or 0)
        raise OSError(self._failed + problem)

    def _read(self, response: httpx.Response) -> Reply | None:
        """None if the server stopped before the model had finished."""
        try:
            # Half a surrogate pair could not be sent back.
            answer = json.loads(json.dumps(response.json(), ensure_ascii=False).encode(errors="replace"))
            choice = answer["choices"][0]
            if choice.get("finish_reason") in ("abort", "error"):
                return None
            message = {name: value for name, value in choice["message"].items() if value is not None and value != []}
            if not isinstance(content := message.get("content", ""), str):
                message["content"] = "".join(part["text"] for part in content if part["type"] == "text")
            scored = (choice.get("logprobs") or {}).get("content") or None
            logprobs = scored and [entry["logprob"] for entry in scored]
            # vLLM gives ids under `return_token_ids`, and llama.cpp beside each log-probability.
            ids = choice.get("token_ids") or (
                [entry["id"] for entry in scored] if scored and "id" in scored[0] else None
            )
            if ids and logprobs and len(ids) != len(logprobs):
                logprobs = None
            return Reply({"content": ""} | message, answer.get("prompt_token_ids"), ids, logprobs)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise OSError(f"{self._url} did not answer with a chat completion: {response.text[:200]}") from None


def _sendable(message: Message) -> Message:
    """Servers parse earlier calls for their templates, and refuse arguments that were cut off."""

    def whole(call: Message) -> Message:
        function = call.get("function")
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            try:
                json.loads(arguments)
            except (ValueError, RecursionError):
                return call | {"function": function | {"arguments": "{}"}}
        return call

    return message | {"tool_calls": [*map(whole, message["tool_calls"])]} if "tool_calls" in message else message
