"""Documents as tokens on disk, end to end: one file to train on, and one held out."""

import itertools
import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from tercet.train import files
from tercet.train.batches import Example, draw, shuffled
from tercet.train.documents import Document
from tercet.train.tokenizer import ByteTokenizer, Control, Tokenizer, utf8

MIN_BYTES = 100
HELD_OUT_TOKENS = 1 << 16  # how many the held-out loss is measured on

_VERSION = 1
_INDEX = "corpus.json"
_SEPARATOR = bytes([ByteTokenizer().control(Control.END_OF_TEXT)])
_STRETCHES = 64
_MIN_STRETCH_BYTES = 1 << 14
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT_BYTES = 1 << 21  # of each stretch
_MOST_SAMPLE_BYTES = 1 << 22  # of each stretch, to train a tokenizer on
_MOST_COUNTED_TOKENS = 1 << 24
_PIECE_BYTES = 1 << 13  # a BPE's time grows faster than a word's length
_PIECES_AT_ONCE = 256


class Corpus:
    """Examples are windows of the tokens, so one may hold several documents, or part of one."""

    def __init__(self, folder: Path, context: int) -> None:
        index = files.read_versioned(folder / _INDEX, _VERSION, "type", "tokens", "bytes")
        self.training, self.held_out = (
            files.mapped_array(folder / f"{name}.bin", index["type"], index["tokens"][name])
            for name in ("training", "held_out")
        )
        self.training_bytes: int = index["bytes"]["training"]
        self.held_out_bytes: int = index["bytes"]["held_out"]
        self.longest = context

    def training_example(self, index: int, seed: int) -> Example:
        # One window fewer than fit leaves room to move their edges at each pass.
        count = max(1, (len(self.training) - 1) // self.longest - 1)
        slack = max(1, len(self.training) - count * self.longest)
        start = draw(seed, index // count) % slack + shuffled(index, count, seed) * self.longest
        return Example(self.training[start : start + self.longest + 1].astype(np.int64))

    def held_out_examples(self) -> list[Example]:
        """Evenly spread windows, whose targets do not overlap."""
        count = max(1, (len(self.held_out) - 1) // self.longest)
        chosen = np.linspace(0, count - 1, min(count, math.ceil(HELD_OUT_TOKENS / self.longest))).round().astype(int)
        return [Example(self.held_out[at : at + self.longest + 1].astype(np.int64)) for at in chosen * self.longest]

    def frequency_loss(self, vocab_size: int) -> float:
        """The held-out loss, in nats per token, of a model that knows only how often each token occurs."""
        counts = np.ones(vocab_size)
        for stretch in np.array_split(self.training, _STRETCHES):
            counts += np.bincount(stretch[: _MOST_COUNTED_TOKENS // _STRETCHES], minlength=vocab_size)
        targets = np.concatenate([example.tokens[1:] for example in self.held_out_examples()])
        return float(-np.log(counts / counts.sum())[targets].mean())


def write_corpus(
    folder: Path, documents: Iterable[Document], choose_tokenizer: Callable[[Iterator[str]], Tokenizer]
) -> Tokenizer:
    """Reads `documents` once. `choose_tokenizer` is given a sample of the text that is not held out."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        _spool(documents, spool)
        with mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ) as text:
            parts = dict(zip(("training", "held_out"), _split(text), strict=True))
            starts = (span[:_MOST_SAMPLE_BYTES] for span in parts["training"])
            sample = (piece for span in starts for piece in _pieces(text, span) if piece != _SEPARATOR)
            tokenizer = choose_tokenizer(piece.decode(errors="ignore") for piece in sample)
            dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
            tokens = {}
            with tqdm(desc="tokenizing", total=len(text), unit="B", unit_scale=True, disable=None, delay=2) as bar:
                for name, spans in parts.items():
                    pieces = _joined(text, spans)
                    tokens[name] = _write_tokens(folder / f"{name}.bin", pieces, tokenizer, dtype, bar.update)
            sizes = {
                name: sum(len(span) + _needs_separator(text, span, spans) for span in spans)
                for name, spans in parts.items()
            }
    if min(tokens.values()) < 2:
        raise ValueError(f"the tokenizer makes only {sum(tokens.values())} tokens of this text; training needs more")
    files.write_versioned(folder / _INDEX, _VERSION, {"type": dtype.str, "tokens": tokens, "bytes": sizes})
    return tokenizer


def _spool(documents: Iterable[Document], spool: IO[bytes]) -> None:
    size = 0
    with tqdm(desc="reading", unit="B", unit_scale=True, disable=None, delay=2) as bar:
        for document in documents:
            start, is_blank = spool.tell(), True
            spool.write(_SEPARATOR)
            for piece in [document] if isinstance(document, str) else document:
                bar.update(spool.write(utf8(piece)))
                is_blank = is_blank and not piece.strip()
            if is_blank:
                spool.truncate(spool.seek(start))
            else:
                size += spool.tell() - start - 1
    if size < MIN_BYTES:
        raise ValueError(f"the data holds {size} bytes of text; training needs at least {MIN_BYTES}")
    spool.flush()


def _split(text: mmap.mmap) -> tuple[list[range], list[range]]:
    """The end of each stretch is held out, so that the held-out text samples the whole, whatever its order."""
    count = min(_STRETCHES, max(1, len(text) // _MIN_STRETCH_BYTES))
    held_out = min(_MOST_HELD_OUT_BYTES, int(len(text) // count * _HELD_OUT_SHARE))
    ends = [_character_start(text, len(text) * (index + 1) // count) for index in range(count)]
    cuts = [_character_start(text, end - held_out) for end in ends]
    return list(map(range, [0, *ends], cuts)), list(map(range, cuts, ends))


def _character_start(text: mmap.mmap, at: int) -> int:
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at -= 1
    return at


def _needs_separator(text: mmap.mmap, span: range, spans: list[range]) -> bool:
    """The other part's text lay between it and the span before."""
    return span != spans[0] and text[span.start] != _SEPARATOR[0]


def _joined(text: mmap.mmap, spans: list[range]) -> Iterator[bytes]:
    for span in spans:
        if _needs_separator(text, span, spans):
            yield _SEPARATOR
        yield from _pieces(text, span)


def _pieces(text: mmap.mmap, span: range) -> Iterator[bytes]:
    """Separators, and the text between them, cut before a line end or a space where there is one."""
    start = span.start
    while start < span.stop:
        end = min(start + _PIECE_BYTES, span.stop)
        if (separator := text.find(_SEPARATOR, start, end)) >= 0:
            end = max(separator, start + 1)
        elif end < span.stop:
            gaps = (text.rfind(gap, start + _PIECE_BYTES // 2, end) for gap in (b"\n", b" "))
            end = next((gap for gap in gaps if gap >= 0), _character_start(text, end))
        yield text[start:end]
        start = end


def _write_tokens(
    path: Path,
    pieces: Iterator[bytes],
    tokenizer: Tokenizer,
    dtype: np.dtype[np.generic],
    advance: Callable[[int], object],
) -> int:
    end_of_text = [tokenizer.control(Control.END_OF_TEXT)]
    with files.synced(path) as file:
        while some := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            if isinstance(tokenizer, ByteTokenizer):
                file.writelines(some)
            else:
                encoded = iter(tokenizer.encode_batch([piece.decode() for piece in some if piece != _SEPARATOR]))
                for piece in some:
                    file.write(np.array(end_of_text if piece == _SEPARATOR else next(encoded), dtype).tobytes())
            advance(sum(map(len, some)))
        return file.tell() // dtype.itemsize
