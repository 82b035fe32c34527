"""Users' conversations: read from JSONL, and kept on disk as tokens with the marks of those to learn."""

import collections
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tercet.train import chat, files, text_files
from tercet.train.batches import Example, shuffled
from tercet.train.messages import doubts, fields_of, list_of, read_messages, read_tools
from tercet.train.tokenizer import Tokenizer, report_losses

Record = tuple[str, object]  # where a conversation comes from, and the conversation

_VERSION = 1
_INDEX = "conversations.json"
_HOLD_OUT_ONE_IN = 20
_MOST_HELD_OUT = 256
_CHECKED_FOR_LOSSES = 256
_MOST_DOUBTS = 10
_EXPECTED = 'each line must be one JSON object, like {"messages": [{"role": "user", "content": "..."}, ...]}'


class Conversations:
    """An example is one whole conversation."""

    def __init__(self, folder: Path) -> None:
        index = files.read_versioned(folder / _INDEX, _VERSION, "tokens", "learned", "longest", "training", "held_out")
        self.token_count: int = index["tokens"]
        self.learned_count: int = index["learned"]
        self.longest: int = index["longest"]
        self._tokens = files.mapped_array(folder / "tokens.bin", "<u4", self.token_count)
        self._is_learned = files.mapped_array(folder / "learned.bin", "?", self.token_count)
        self.training, self.held_out = (
            files.mapped_array(folder / f"{name}.bin", "<i8", 2 * index[name]).reshape(-1, 2)
            for name in ("training", "held_out")
        )

    def training_example(self, index: int, seed: int) -> Example:
        return self._example(*self.training[shuffled(index, len(self.training), seed)])

    def held_out_examples(self) -> list[Example]:
        return [self._example(start, end) for start, end in self.held_out]

    def _example(self, start: int, end: int) -> Example:
        return Example(self._tokens[start:end].astype(np.int64), np.array(self._is_learned[start:end]))


def read_conversations(path: Path, report: Callable[[str], None]) -> Iterator[Record]:
    """Of a JSONL file, or of those that are in a folder now."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    paths = []
    for file in text_files.files_under(path, {"__pycache__"}, report) if path.is_dir() else [path]:
        if file == path or text_files.suffix_of(file) in text_files.JSONL_SUFFIXES:
            paths.append(file)
        else:
            report(f"left out: {file} does not end in .jsonl")
    return (record for file in paths for record in _read_file(file))


def write_conversations(
    folder: Path, records: Iterable[Record], tokenizer: Tokenizer, context: int, report: Callable[[str], None]
) -> None:
    lengths, digests, learned, unanswered = list[int](), bytearray(), 0, []
    doubted, first_doubted, sample = collections.Counter[str](), dict[str, str](), list[str]()
    with files.synced(folder / "tokens.bin") as token_file, files.synced(folder / "learned.bin") as mask_file:
        for place, record in tqdm(records, desc="tokenizing", unit=" conversations", disable=None, delay=2):
            try:
                messages, functions = _parts(record)
                tokens, mask = _encode(messages, functions, tokenizer, context)
                for doubt in set(doubts(messages, functions)):
                    doubted[doubt] += 1
                    first_doubted.setdefault(doubt, place)
                if len(lengths) < _CHECKED_FOR_LOSSES and tokens:
                    sample += [message.text for message in read_messages(messages)]
            except RecursionError as error:
                raise ValueError(f"{place}: the JSON is nested too deeply") from error
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from error
            if not tokens:
                unanswered.append(place)
                continue
            token_file.write(data := np.array(tokens, "<u4").tobytes())
            mask_file.write(bytes(mask))
            digests += hashlib.blake2b(data, digest_size=8).digest()
            lengths.append(len(tokens))
            learned += sum(mask)
    report_losses(tokenizer, sample, report)
    for doubt, count in doubted.most_common(_MOST_DOUBTS):
        report(f"{doubt}, in {count:,} of the conversations; the first is {first_doubted[doubt]}")
    if unanswered:
        report(f"left out: {len(unanswered):,} without an assistant's message to learn; the first is {unanswered[0]}")
    if not lengths:
        raise ValueError("the data holds no conversation with an assistant's message to learn")

    ends = np.cumsum(lengths)
    spans = np.stack([ends - lengths, ends], axis=1).astype("<i8")
    # By content, so that no copy of a held-out conversation is trained on.
    keys = np.frombuffer(digests, "<u8")
    distinct, firsts = np.unique(keys, return_index=True)
    count = min(_MOST_HELD_OUT, len(distinct) // _HOLD_OUT_ONE_IN)
    parts = {"training": spans[keys >= distinct[count]], "held_out": spans[firsts[:count]]}
    for name, part in parts.items():
        with files.synced(folder / f"{name}.bin") as file:
            file.write(part.tobytes())
    sizes = {"tokens": int(ends[-1]), "learned": learned, "longest": max(lengths) - 1}
    files.write_versioned(folder / _INDEX, _VERSION, sizes | {name: len(part) for name, part in parts.items()})


def _read_file(path: Path) -> Iterator[Record]:
    for number, value in text_files.json_values(path, _EXPECTED):
        if _is_list_of_conversations(value):
            yield from ((f"{path}, line {number}, item {n}", item) for n, item in enumerate(value, start=1))
        else:
            yield f"{path}, line {number}", value


def _is_list_of_conversations(value: object) -> bool:
    """A bare list of messages is one conversation."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, list) or (isinstance(first, dict) and "messages" in map(str.lower, first))


def _parts(record: object) -> tuple[list[Any], list[dict[str, Any]]]:
    """A conversation's messages and tools."""
    fields = {"messages": record} if isinstance(record, list) else fields_of(record, "a conversation")
    if "messages" not in fields:
        raise ValueError(f'it has no "messages", but {json.dumps(list(fields)[:10])}; {_EXPECTED}')
    messages = [*list_of(fields["messages"], "messages")]
    if (system := fields.get("system")) and not any(message.role == "system" for message in read_messages(messages)):
        messages.insert(0, {"role": "system", "content": system})
    return messages, read_tools(fields.get("tools") or fields.get("functions"))


def _encode(messages: object, functions: object, tokenizer: Tokenizer, context: int) -> tuple[list[int], list[bool]]:
    """Up to the last token that is learned."""
    tokens, mask = chat.encode(tokenizer, messages, functions)
    length = bytes(mask).rfind(1) + 1
    if length > context:
        raise ValueError(f"it has {length:,} tokens, and the limit is {context:,}; raise --context, or shorten it")
    return tokens[:length], mask[:length]
