"""Continues a prompt as text."""

import codecs
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from tercet.model import LanguageModel, generate, load
from tercet.train.corpus import END_OF_TEXT
from tercet.train.placement import place, precision

# A model can emit any byte, and a terminal would obey these.
_CONTROL_CHARACTERS = {code: "\ufffd" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def printable(tokens: Iterable[int]) -> Iterator[str]:
    """The characters of byte tokens, as they are completed, up to the end of the document."""
    pieces = (bytes([token]) for token in itertools.takewhile(lambda token: token != END_OF_TEXT, tokens))
    return (text.translate(_CONTROL_CHARACTERS) for text in codecs.iterdecode(pieces, "utf-8", errors="replace"))


def print_continuation(model: LanguageModel, prompt: str, max_bytes: int, temperature: float, seed: int | None) -> None:
    encoded = prompt.encode(errors="surrogateescape")
    tokens = generate(model, encoded or [END_OF_TEXT], max_tokens=max_bytes, temperature=temperature, seed=seed)
    print(encoded.decode(errors="replace"), end="", flush=True)
    with precision(model.head.weight.device):
        for text in printable(tokens):
            print(text, end="", flush=True)
    print()


def run(directory: Path, prompt: str, max_bytes: int, temperature: float, seed: int | None, device: str) -> None:
    """`tercet generate`."""
    model = load(directory)
    if model.config.vocab_size != 256:
        raise ValueError(f"the model in {directory} has {model.config.vocab_size} tokens, not the 256 bytes")
    print_continuation(model.to(place(device)), prompt, max_bytes, temperature, seed)
