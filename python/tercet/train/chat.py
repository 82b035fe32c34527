"""The chat format: messages as tokens, and a sampled reply as a message. docs/training.md shows it.

Each text is encoded alone, between controls. So no text can forge the structure, and a conversation's tokens are those
of its messages, end to end."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tercet.train.messages import Message, read_messages, read_tools
from tercet.train.tokenizer import Control, Tokenizer

_Field = tuple[Control, str]  # a control, and the text after it


class MalformedReplyError(ValueError):
    """A model's tokens are not an assistant's message."""


def encode(tokenizer: Tokenizer, messages: object, tools: object = None) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether the assistant wrote it: its message and its end, but not its heading."""
    pieces: list[tuple[Control | str, bool]] = []
    if functions := read_tools(tools):
        pieces += [(Control.TOOLS, False), (_json(functions), False), (Control.END, False)]
    for message in read_messages(messages, functions):
        pieces.append((Control[message.role.upper()], False))
        pieces += [(piece, message.role == "assistant" and message.is_learned) for piece in _body(message)]
    texts = iter(tokenizer.encode_batch([piece for piece, _ in pieces if isinstance(piece, str)]))
    tokens: list[int] = []
    mask: list[bool] = []
    for piece, is_learned in pieces:
        ids = next(texts) if isinstance(piece, str) else [tokenizer.control(piece)]
        tokens += ids
        mask += [is_learned] * len(ids)
    return tokens, mask


def prompt(tokenizer: Tokenizer, messages: object, tools: object = None) -> list[int]:
    """The tokens after which the assistant speaks."""
    return [*encode(tokenizer, messages, tools)[0], tokenizer.control(Control.ASSISTANT)]


def parse_reply(tokenizer: Tokenizer, tokens: Sequence[int]) -> dict[str, Any]:
    """The assistant's message, in OpenAI's form, of the tokens that followed a prompt."""
    fields = _fields(tokenizer, tokens)
    if fields[-1] == (Control.END, ""):
        fields.pop()
    message: dict[str, Any] = {"role": "assistant", "content": _take(fields, Control.ASSISTANT)}
    if _next(fields) == Control.THINK and not message["content"]:
        message["reasoning_content"] = _take(fields, Control.THINK)
        message["content"] = _take(fields, Control.ANSWER)
    while fields:
        calls = message.setdefault("tool_calls", [])
        calls.append({"id": f"call_{len(calls)}", "type": "function", "function": _take_call(fields)})
    return message


def _body(message: Message) -> Iterator[Control | str]:
    if message.reasoning and message.role == "assistant":
        yield from (Control.THINK, message.reasoning, Control.ANSWER)
    yield message.text
    for call in message.calls:
        yield from (Control.CALL, call.name)
        for key, value in call.arguments.items():
            yield from (Control.KEY, key)
            # Strings are mostly commands and code, which the model then writes as it read them: without escapes.
            yield from (Control.STRING, value) if isinstance(value, str) else (Control.JSON, _json(value))
    yield Control.END


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _fields(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[_Field]:
    runs: list[tuple[Control, list[int]]] = [(Control.ASSISTANT, [])]
    for token in tokens:
        if (control := tokenizer.as_control(token)) is None:
            runs[-1][1].append(token)
        else:
            runs.append((control, []))
    return [(control, tokenizer.decode(text)) for control, text in runs]


def _next(fields: list[_Field]) -> Control | None:
    return fields[0][0] if fields else None


def _take(fields: list[_Field], expected: Control) -> str:
    if _next(fields) != expected:
        found = fields[0][0].spelling if fields else "nothing"
        raise MalformedReplyError(f"the reply has {found} where {expected.spelling} belongs")
    return fields.pop(0)[1]


def _take_call(fields: list[_Field]) -> dict[str, str]:
    if not (name := _take(fields, Control.CALL)):
        raise MalformedReplyError("the reply calls a tool without a name")
    arguments: dict[str, Any] = {}
    while _next(fields) == Control.KEY:
        key = _take(fields, Control.KEY)
        if _next(fields) == Control.JSON:
            try:
                arguments[key] = json.loads(_take(fields, Control.JSON))
            except (ValueError, RecursionError) as error:
                raise MalformedReplyError(f"the reply's argument {key!r} is not JSON: {error}") from error
        else:
            arguments[key] = _take(fields, Control.STRING)
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
