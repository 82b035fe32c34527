"""OpenAI's chat messages, in the forms that people and SDKs save them, as one checked form."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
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
_CALLS = ("tool_calls", "toolcalls", "tool_call", "function_call")
_THOUGHTS = ("reasoning_content", "reasoning", "thinking")
_SCHEMAS = ("parameters", "input_schema", "inputschema")
_READ = {"role", "content", "refusal", "weight", "train", "tool_call_id", "name", *_CALLS, *_THOUGHTS}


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
    name: str | None = None  # of the tool that answers


def read_messages(messages: object, functions: Sequence[Mapping[str, Any]] = ()) -> list[Message]:
    """The results of parallel calls are put in the calls' order, which is all that ties the two in the tokens."""
    read = []
    for number, message in enumerate(list_of(messages, "messages"), start=1):
        try:
            read.append(_message(fields_of(message, "a message"), functions))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from error
    ordered: list[Message] = []
    for is_result, run in itertools.groupby(read, lambda message: message.role == "tool"):
        ordered += _in_order_of(ordered[-1].calls if is_result and ordered else (), list(run))
    return ordered


def read_tools(tools: object) -> list[dict[str, Any]]:
    """Each tool's name, description and parameters."""
    functions: list[dict[str, Any]] = []
    for number, tool in enumerate(list_of(tools or [], "tools"), start=1):
        function = _function_of(tool, f"tool {number}")
        schema = _first_of(function, _SCHEMAS, function.get("parameters"))
        if isinstance(schema, str):
            schema = _parsed(schema, f"the parameters of tool {number}")
        if isinstance(schema, Mapping) and isinstance(properties := schema.get("properties"), Mapping):
            schema = {**schema, "properties": {key: value for key, value in properties.items() if value is not None}}
        if schema is not None:
            function["parameters"] = schema
        functions.append({key: function[key] for key in ("name", "description", "parameters") if key in function})
    return functions


def doubts(messages: object, functions: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What readable messages hold that may not be learned as their writer meant."""
    for message in list_of(messages, "messages"):
        for name, value in fields_of(message, "a message").items():
            if value and name not in _READ:
                yield f"a message's field {_shown(name)} is ignored"
    described = {function["name"] for function in functions}
    for message in read_messages(messages, functions):
        if any(None in call.arguments.values() for call in message.calls if call.name not in described):
            yield 'a null argument is learned, since no "tools" say whether it is one'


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


def _first_of(fields: dict[str, Any], names: Sequence[str], otherwise: Any) -> Any:
    return next((fields[name] for name in names if fields.get(name)), otherwise)


def _message(fields: dict[str, Any], functions: Sequence[Mapping[str, Any]]) -> Message:
    if "role" not in fields:
        raise ValueError(f'it has no "role"; its fields are {_shown(list(fields))}')
    if (role := _ROLES.get(str(fields["role"]).strip().lower())) is None:
        raise ValueError(f"the role {_shown(fields['role'])} is none of {', '.join(_ROLES)}")
    listed = _first_of(fields, _CALLS, [])
    calls = tuple(
        _call(call, functions) for call in ([listed] if isinstance(listed, Mapping) else list_of(listed, "tool_calls"))
    )
    if calls and role != "assistant":
        raise ValueError(f"only the assistant can call tools, but the role is {role}")
    reasoning = _first_of(fields, _THOUGHTS, "")
    reasoning = "" if isinstance(reasoning, bool) else _text(reasoning)  # a setting, and no thoughts
    content = _first_of(fields, ("content", "refusal"), fields.get("content", fields.get("refusal")))
    if content is None and not calls and not reasoning:
        raise ValueError(f'it has no "content"; its fields are {_shown(list(fields))}')
    if role == "tool":
        call_id = fields.get("tool_call_id")
        return Message(role, _result(content), call_id=str(call_id) if call_id else None, name=fields.get("name"))
    if (weight := fields.get("weight", 1)) not in (0, 1, "0", "1"):
        raise ValueError(f'"weight" must be 0 or 1, not {_shown(weight)}')
    is_learned = int(weight) == 1 and fields.get("train") is not False
    return Message(role, "" if content is None else _text(content), reasoning, calls, is_learned)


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


def _call(call: object, functions: Sequence[Mapping[str, Any]]) -> Call:
    function = _function_of(call, "a call")
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if "arguments" not in function and (unread := {"args", "input"} & set(function)):
        raise ValueError(f'the call of {name} has "{unread.pop()}" where "arguments" is expected')
    if isinstance(arguments, str):
        arguments = _parsed(arguments.strip() or "{}", f"the arguments of {name}")
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of {name} must be an object, not {_shown(arguments)}")
    # Columnar formats give each call the arguments of all, as nulls.
    for schema in (offered.get("parameters") for offered in functions if offered["name"] == name):
        own = (schema.get("properties") if isinstance(schema, Mapping) else None) or ()
        arguments = {key: value for key, value in arguments.items() if value is not None or key in own}
    identity = fields_of(call, "a call").get("id")
    return Call(name, arguments, str(identity) if identity else None)


def _function_of(value: object, what: str) -> dict[str, Any]:
    """Of {"function": {"name": ...}}, or of the flat form."""
    function = fields_of(fields_of(value, what).get("function", value), f"the function of {what}")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f'{what} has no "name"')
    return function


def _in_order_of(calls: Sequence[Call], results: list[Message]) -> list[Message]:
    if len(calls) < 2:
        return results
    ids, names = [call.id for call in calls], [call.name for call in calls]
    if None not in ids and len(set(ids)) == len(ids) and all(result.call_id for result in results):
        if unknown := [result.call_id for result in results if result.call_id not in ids]:
            raise ValueError(f"the tool_call_id {_shown(unknown[0])} is not among the calls {_shown(ids)}")
        places = [ids.index(result.call_id) for result in results]
    elif len(set(names)) == len(names) and all(result.name in names for result in results):
        places = [names.index(result.name or "") for result in results]
    else:
        return results
    if missing := set(range(max(places))) - set(places):
        raise ValueError(f"the call of {names[min(missing)]} has no result, so a later call's would be read as its own")
    return [results[index] for index in sorted(range(len(results)), key=places.__getitem__)]


def list_of(value: object, name: str) -> Sequence[Any]:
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
