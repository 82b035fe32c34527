import json
import random
from pathlib import Path

import pytest
import tokenizers

from tercet.train import chat
from tercet.train.tokenizer import (
    ByteTokenizer,
    Control,
    SubwordTokenizer,
    load_tokenizer,
    read_tokenizer,
    train_tokenizer,
)

BYTES = ByteTokenizer()
SPELLINGS = [control.spelling for control in Control]
BPE = train_tokenizer([Path(json.__file__).read_text(), "".join(SPELLINGS) * 50], 512)
TOOL = {"name": "bash", "description": "Runs it", "parameters": {"type": "object"}}


def words_that_include_the_controls():
    vocabulary = {word: index for index, word in enumerate(["?", "a", *SPELLINGS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(SPELLINGS[:4])
    inner.add_tokens(SPELLINGS[4:8])
    return SubwordTokenizer(inner)


def call(arguments, identity="a", name="bash"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def conversation(user=None, assistant=None, tool=None):
    return [
        user or {"role": "user", "content": "Count"},
        assistant
        or {"role": "assistant", "content": None, "tool_calls": [call('{"command": "wc \\"f\\"", "n": [1]}')]},
        tool or {"role": "tool", "tool_call_id": "a", "content": '{"lines": 3}'},
        {"role": "assistant", "content": "3"},
    ]


def any_text(draw):
    return "".join(draw.choices([*SPELLINGS, *'ab "\\{}\n\t\0é世🙂ÿ'], k=draw.randrange(8)))


@pytest.mark.parametrize("tokenizer", [BYTES, BPE])
def test_the_format_and_what_is_learned(tokenizer):
    tokens, mask = chat.encode(tokenizer, conversation(), [{"type": "function", "function": TOOL}])
    learned = '<|call|>bash<|key|>command<|string|>wc "f"<|key|>n<|json|>[1]<|end|>'
    assert tokenizer.decode(tokens) == (
        '<|tools|>[{"name":"bash","description":"Runs it","parameters":{"type":"object"}}]<|end|>'
        f'<|user|>Count<|end|><|assistant|>{learned}<|tool|>{{"lines": 3}}<|end|><|assistant|>3<|end|>'
    )
    assert tokenizer.decode(token for token, on in zip(tokens, mask, strict=True) if on) == f"{learned}3<|end|>"


def test_stored_models_keep_their_control_ids():
    assert list(bytes(chat.prompt(BYTES, [{"role": "user", "content": "a"}]))) == [0xFC, 97, 0xFE, 0xFB]
    assert [BYTES.control(control) for control in Control] == [*range(255, 244, -1), 0xC1, 0xC0]
    assert [BPE.control(control) for control in Control] == list(range(499, 512))


@pytest.mark.parametrize("tokenizer", [BYTES, BPE, words_that_include_the_controls()])
def test_no_text_encodes_to_a_control(tokenizer):
    draw = random.Random(0)
    for text in [*SPELLINGS, " ".join(SPELLINGS), "\udcff\udcfe\ud800", *(any_text(draw) for _ in range(200))]:
        assert all(tokenizer.as_control(token) is None for token in tokenizer.encode(text))


@pytest.mark.parametrize("tokenizer", [BYTES, BPE])
def test_any_reply_survives_its_tokens(tokenizer):
    draw = random.Random(1)
    for _ in range(200):
        message = {"role": "assistant", "content": any_text(draw)}
        if draw.random() < 0.3:
            message["reasoning_content"] = "r" + any_text(draw)
        for index in range(draw.randrange(3)):
            arguments = {any_text(draw): draw.choice([any_text(draw), 1, "1", None, [any_text(draw)]]) for _ in "ab"}
            made = call(json.dumps(arguments, ensure_ascii=False), f"call_{index}", "f" + any_text(draw))
            message.setdefault("tool_calls", []).append(made)
        tokens = chat.encode(tokenizer, [message])[0][1:]
        assert chat.parse_reply(tokenizer, tokens) == message
        assert "".join(tokenizer.stream(tokens)) == tokenizer.decode(tokens)


def test_a_conversation_can_be_extended_without_encoding_it_again():
    messages = conversation()
    reply = chat.encode(BPE, messages[1:2])[0][1:]
    assert chat.prompt(BPE, messages[:1]) + reply + chat.prompt(BPE, messages[2:3]) == chat.prompt(BPE, messages[:3])


def test_random_tokens_are_a_message_or_malformed():
    draw, outcomes = random.Random(2), set()
    for _ in range(2000):
        tokens = draw.choices([*map(BYTES.control, Control), *b"a1{" * 3], k=draw.randrange(7))
        try:
            chat.encode(BYTES, [chat.parse_reply(BYTES, tokens)])
            outcomes.add("message")
        except chat.MalformedReplyError:
            outcomes.add("malformed")
    assert outcomes == {"message", "malformed"}


ARGUMENTS = {"command": 'wc "f"', "n": [1]}


@pytest.mark.parametrize(
    "change",
    [
        {"user": {"Role": "User ", "CONTENT": "Count", "name": "x", "tool_calls": None}},
        {"user": {"role": "user", "content": [{"type": "text", "text": "Co"}, {"type": "input_text", "text": "unt"}]}},
        {"assistant": {"role": "assistant", "tool_calls": [call(ARGUMENTS)], "refusal": None, "weight": 1.0}},
        {"assistant": {"role": "assistant", "content": "", "tool_calls": [{"name": "bash", "arguments": ARGUMENTS}]}},
        {"assistant": {"role": "assistant", "tool_calls": json.dumps([call(ARGUMENTS)])}},
        {"assistant": {"role": "assistant", "function_call": {"name": "bash", "arguments": json.dumps(ARGUMENTS)}}},
        {"tool": {"role": "function", "name": "bash", "content": '{"lines": 3}'}},
        {"tool": {"role": "tool", "content": {"lines": 3}}},
        {"tool": {"role": "tool", "content": [{"type": "text", "text": '{"lines": 3}'}]}},
    ],
)
def test_messages_as_people_save_them(change):
    assert chat.encode(BYTES, conversation(**change)) == chat.encode(BYTES, conversation())


def test_parallel_results_follow_the_order_of_their_calls():
    calls = {"role": "assistant", "tool_calls": [call("", "a"), call("{}", "b")]}
    first, second = ({"role": "tool", "tool_call_id": name, "content": name} for name in "ab")
    assert BYTES.decode(chat.encode(BYTES, [calls, second, first])[0]).endswith("<|tool|>a<|end|><|tool|>b<|end|>")
    with pytest.raises(ValueError, match='tool_call_id "c" is not among'):
        chat.encode(BYTES, [calls, {**first, "tool_call_id": "c"}])


def test_a_weight_of_zero_is_not_learned():
    assert not any(chat.encode(BYTES, [{"role": "assistant", "content": "wrong", "weight": 0}])[1])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "robot", "content": "x"}, 'the role "robot" is none of'),
        ({"from": "gpt", "value": "x"}, 'no "role"'),
        ({"role": "assistant", "text": "x"}, 'no "content"'),
        ({"role": "user", "content": 3}, "must be a string or a list"),
        ({"role": "user", "content": "a", "Content": "b"}, "differ only in case"),
        ({"role": "user", "content": [{"type": "image_url"}]}, 'type "image_url"'),
        ({"role": "user", "tool_calls": [call("{}")]}, "only the assistant"),
        ({"role": "assistant", "tool_calls": [call("{'a': 1}")]}, "cannot read the arguments of bash as JSON"),
        ({"role": "assistant", "tool_calls": [call("[" * 100_000)]}, "nested too deeply"),
        ({"role": "assistant", "tool_calls": [call("[1]")]}, "must be an object"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "args": {}}]}, 'has "args" where'),
        ({"role": "assistant", "content": "x", "weight": 0.5}, "must be 0 or 1"),
        ("hello", "must be an object"),
    ],
)
def test_a_bad_message_is_named(message, cause):
    with pytest.raises(ValueError, match=f"message 2: .*{cause}"):
        chat.encode(BYTES, [{"role": "user", "content": "x"}, message])


def test_a_tokenizer_is_saved_and_checked(tmp_path):
    assert isinstance(load_tokenizer(tmp_path), ByteTokenizer)
    BPE.save(tmp_path)
    assert chat.encode(load_tokenizer(tmp_path), conversation()) == chat.encode(BPE, conversation())
    vocabulary = (tmp_path / "vocabulary.json").read_text()
    words_that_include_the_controls().save(tmp_path)
    (tmp_path / "vocabulary.json").write_text(vocabulary)
    with pytest.raises(ValueError, match="another tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "vocabulary.json").write_text(vocabulary.replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match=r"is version 2.*upgrade"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_tokenizer_neither_cuts_nor_pads(tmp_path, encoding):
    BPE.save(tmp_path)
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    inner.enable_truncation(4)
    inner.enable_padding(length=100)
    (tmp_path / "tokenizer.json").write_text(inner.to_str(), encoding=encoding)
    assert read_tokenizer(tmp_path).encode("one two three four five") == BPE.encode("one two three four five")
