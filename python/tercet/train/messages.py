"""OpenAI's chat messages, in the forms that people and SDKs save them, as one checked form."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


@dataclasses.dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    is_learned: bool = True
    call_id: str | None = None  # the call that a tool's message answers


def read_messages(messages: object) -> list[Message]:
    """The results of parallel calls are put in the calls' order, which is all that ties the two in the tokens."""
    read = []
    for number, message in enumerate(_list_of(messages, "messages"), start=1):
        try:
            read.append(_message(fields_of(message, "a message")))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from error
    ordered: list[Message] = []
    for is_result, run in itertools.groupby(read, lambda message: message.role == "tool"):
        ordered += _in_order_of(ordered[-1].calls if is_result and ordered else (), list(run))
    return ordered


def read_tools(tools: object) -> list[dict[str, Any]]:
    """Each tool's name, description and parameters."""
    functions: list[dict[str, Any]] = []
    for number, tool in enumerate(_list_of(tools or [], "tools"), start=1):
        function = _function_of(tool, f"tool {number}")
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _parsed(function["parameters"], f"the parameters of tool {number}")
        functions.append({key: function[key] for key in ("name", "description", "parameters") if key in function})
    return functions


def fields_of(value: object, what: str) -> dict[str, Any]:
    """An object's fields by lower-case name, without the nulls that SDKs and data frames fill in."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} must be an object, not {_shown(value)}")
    given = [(str(key).strip().lower(), item) for key, item in value.items() if not _is_missing(item)]
    if len(fields := dict(given)) < len(given):
        raise ValueError(f"{what} has fields that differ only in case: {_shown(list(value))}")
    return fields


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _message(fields: dict[str, Any]) -> Message:
    if "role" not in fields:
        raise ValueError(f'it has no "role"; its fields are {_shown(list(fields))}')
    if (role := _ROLES.get(str(fields["role"]).strip().lower())) is None:
        raise ValueError(f"the role {_shown(fields['role'])} is none of {', '.join(_ROLES)}")
    listed = _list_of(fields.get("tool_calls") or [], "tool_calls")
    calls = tuple(_call(call) for call in listed or filter(None, [fields.get("function_call")]))
    if calls and role != "assistant":
        raise ValueError(f"only the assistant can call tools, but the role is {role}")
    reasoning = _text(fields.get("reasoning_content") or fields.get("reasoning") or "")
    content = fields.get("content", fields.get("refusal"))
    if content is None and not calls and not reasoning:
        raise ValueError(f'it has no "content"; its fields are {_shown(list(fields))}')
    if role == "tool":
        call_id = fields.get("tool_call_id")
        return Message(role, _result(content), call_id=str(call_id) if call_id else None)
    if (weight := fields.get("weight", 1)) not in (0, 1, "0", "1"):
        raise ValueError(f'"weight" must be 0 or 1, not {_shown(weight)}')
    return Message(role, "" if content is None else _text(content), reasoning, calls, is_learned=int(weight) == 1)


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"the content must be a string or a list of parts, not {_shown(content)}")
    return "".join(part if isinstance(part, str) else _part(fields_of(part, "a part")) for part in content)


def _part(fields: dict[str, Any]) -> str:
    kind = str(fields.get("type", "text")).lower()
    if kind not in _TEXT_PARTS:
        raise ValueError(f"it has a part of type {_shown(kind)}, and only text can be trained on")
    if not isinstance(text := fields.get(_TEXT_PARTS[kind]), str):
        raise ValueError(f'a part\'s "{_TEXT_PARTS[kind]}" must be a string, not {_shown(text)}')
    return text


def _result(content: object) -> str:
    """A tool's result is often saved as the value that it returned."""
    parts = content if isinstance(content, list) else []
    kinds = {str(part.get("type")).lower() for part in parts if isinstance(part, Mapping)}
    if isinstance(content, str) or kinds & {*_TEXT_PARTS, "image_url", "image"}:
        return _text(content)
    return json.dumps(content, ensure_ascii=False)


def _call(call: object) -> Call:
    function = _function_of(call, "a call")
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if "arguments" not in function and (unread := {"args", "input"} & set(function)):
        raise ValueError(f'the call of {name} has "{unread.pop()}" where "arguments" is expected')
    if isinstance(arguments, str):
        arguments = _parsed(arguments.strip() or "{}", f"the arguments of {name}")
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {name} must be an object, not {_shown(arguments)}")
    identity = fields_of(call, "a call").get("id")
    return Call(name, arguments, str(identity) if identity else None)


def _function_of(value: object, what: str) -> dict[str, Any]:
    """Of {"function": {"name": ...}}, or of the flat form."""
    function = fields_of(fields_of(value, what).get("function", value), f"the function of {what}")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f'{what} has no "name"')
    return function


def _in_order_of(calls: Sequence[Call], results: list[Message]) -> list[Message]:
    places = {call.id: place for place, call in enumerate(calls)}
    if len(calls) < 2 or None in places or len(places) < len(calls) or any(r.call_id is None for r in results):
        return results
    if unknown := [result.call_id for result in results if result.call_id not in places]:
        raise ValueError(f"the tool_call_id {_shown(unknown[0])} is not among the calls {_shown(list(places))}")
    return sorted(results, key=lambda result: places[result.call_id])


def _list_of(value: object, name: str) -> Sequence[Any]:
    if isinstance(value, str):  # columnar formats keep a ragged field as JSON text
        value = _parsed(value, f'"{name}"')
    if not isinstance(value, list | tuple):
        raise ValueError(f'"{name}" must be a list, not {_shown(value)}')
    return value


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"cannot read {what} as JSON ({error.msg}): {_shown(text)}") from error
    except RecursionError as error:
        raise ValueError(f"the JSON of {what} is nested too deeply") from error


def _shown(value: object) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= 80 else f"{text[:77]}..."
