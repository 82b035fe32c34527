"""Continues a prompt, or answers it, as text."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tercet.model import Config, LanguageModel, generate, load
from tercet.train import chat, text_files
from tercet.train.placement import place, precision
from tercet.train.tokenizer import VOCABULARY, Control, Tokenizer, is_for_chat, load_tokenizer, utf8

# A model can emit any character, and a terminal would obey these.
_CONTROL_CHARACTERS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float
    seed: int | None


def printable(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS)


def print_tokens(model: LanguageModel, tokenizer: Tokenizer, prompt: Sequence[int], how: Sampling) -> None:
    """What follows the prompt, up to the end of the document, or of the message if the prompt has begun one."""
    stops = {tokenizer.control(Control.END_OF_TEXT)}
    if prompt[-1] == tokenizer.control(Control.ASSISTANT):
        stops.add(tokenizer.control(Control.END))
    tokens = generate(model, prompt, max_tokens=how.max_tokens, temperature=how.temperature, seed=how.seed)
    with precision(model.head.weight.device):
        for text in tokenizer.stream(itertools.takewhile(lambda token: token not in stops, tokens), after=prompt):
            print(printable(text), end="", flush=True)
    print()


def print_continuation(model: LanguageModel, tokenizer: Tokenizer, prompt: str, how: Sampling) -> None:
    print(utf8(prompt).decode(), end="", flush=True)
    print_tokens(model, tokenizer, tokenizer.encode(prompt) or [tokenizer.control(Control.END_OF_TEXT)], how)


def tokenizer_of(checkpoint: Path, config: Config) -> Tokenizer:
    folder = _folder_of(checkpoint)
    tokenizer = load_tokenizer(folder)
    if tokenizer.vocab_size != config.vocab_size:
        has_one = (folder / VOCABULARY).exists()
        other = f"the {tokenizer.vocab_size} of its tokenizer" if has_one else f"the 256 bytes, and no {VOCABULARY}"
        raise ValueError(f"the model in {checkpoint} has {config.vocab_size} tokens, not {other}")
    return tokenizer


class Chat(NamedTuple):
    is_on: bool | None  # None leaves it to the model's folder
    system: str | None
    tools: Path | None


def run(checkpoint: Path, prompt: str, how: Sampling, device: str, as_chat: Chat) -> None:
    """`tercet generate`."""
    has_preamble = as_chat.system is not None or as_chat.tools is not None
    if has_preamble and as_chat.is_on is False:
        raise ValueError("--system and --tools begin a chat, so they cannot go with --no-chat")
    model = load(checkpoint)
    tokenizer = tokenizer_of(checkpoint, model.config)
    model.to(place(device))
    if (has_preamble or is_for_chat(_folder_of(checkpoint))) if as_chat.is_on is None else as_chat.is_on:
        texts = {"system": as_chat.system, "user": prompt}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text is not None]
        print_tokens(model, tokenizer, chat.prompt(tokenizer, messages, _read_tools(as_chat.tools)), how)
    else:
        print_continuation(model, tokenizer, prompt, how)


def _read_tools(path: Path | None) -> list[object]:
    values = text_files.json_values(path, "the file must hold a JSON list of tools") if path else ()
    return [tool for _, value in values for tool in (value if isinstance(value, list) else [value])]


def _folder_of(checkpoint: Path) -> Path:
    return checkpoint if checkpoint.is_dir() else checkpoint.parent
