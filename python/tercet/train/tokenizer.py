"""Text as tokens. The control tokens lie outside the text's vocabulary, so that no text can encode to one."""

import abc
import codecs
import collections
import enum
import itertools
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tercet.train import files

VOCABULARY = "vocabulary.json"
TOKENIZER = "tokenizer.json"

_VERSION = 1
_ALIGNMENT = 64  # of the vocabulary's size, for the speed of the output layer
_NOT_IN_UTF8 = (*range(0xFF, 0xF4, -1), 0xC1, 0xC0)


class Control(enum.IntEnum):
    """Stored models depend on these numbers."""

    END_OF_TEXT = 0
    END = 1
    SYSTEM = 2
    USER = 3
    ASSISTANT = 4
    TOOL = 5
    TOOLS = 6
    THINK = 7
    ANSWER = 8
    CALL = 9
    KEY = 10
    STRING = 11
    JSON = 12

    @property
    def spelling(self) -> str:
        return f"<|{self.name.lower()}|>"


class Tokenizer(abc.ABC):
    kind: str

    def __init__(self, vocab_size: int, control_ids: Iterable[int]) -> None:
        self.vocab_size = vocab_size
        self._control_ids = tuple(control_ids)
        self._controls = dict(zip(self._control_ids, Control, strict=True))

    def control(self, control: Control) -> int:
        return self._control_ids[control]

    def as_control(self, token: int) -> Control | None:
        return self._controls.get(token)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def decode(self, tokens: Iterable[int]) -> str:
        """Spells the controls out, so the result is for reading and not for parsing."""
        return "".join(
            self._decode_text(list(run)) if control is None else control.spelling * len(list(run))
            for control, run in itertools.groupby(tokens, self.as_control)
        )

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """As `decode`, in pieces, each as soon as its characters are whole."""
        for control, run in itertools.groupby(tokens, self.as_control):
            if control is None:
                yield from self._stream_text(run, after)
            else:
                yield from (control.spelling for _ in run)
            after = ()

    def save(self, directory: Path, *, chat: bool = False) -> None:
        """`chat` says that the model beside it answers messages."""
        controls = {control.spelling: self.control(control) for control in Control}
        files.write_versioned(directory / VOCABULARY, _VERSION, {"text": self.kind, "chat": chat, "controls": controls})

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abc.abstractmethod
    def _decode_text(self, tokens: list[int]) -> str: ...

    @abc.abstractmethod
    def _stream_text(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]: ...


class ByteTokenizer(Tokenizer):
    """UTF-8, whose 13 unused bytes are the controls."""

    kind = "bytes"

    def __init__(self) -> None:
        super().__init__(256, _NOT_IN_UTF8)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(utf8(text)) for text in texts]

    def _decode_text(self, tokens: list[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def _stream_text(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", errors="replace")


class SubwordTokenizer(Tokenizer):
    """Any of Hugging Face's tokenizers. The controls take the ids after its last."""

    kind = TOKENIZER

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        # A file may keep the settings of its last use, which would cut texts short or make encoding random.
        inner.no_truncation()
        inner.no_padding()
        if isinstance(inner.model, models.BPE):
            inner.model.dropout = None
        inner.encode_special_tokens = True
        self._inner = inner
        self._text_size = max(inner.get_vocab().values(), default=-1) + 1
        end = self._text_size + len(Control)
        super().__init__(end + -end % _ALIGNMENT, range(self._text_size, end))

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        whole = [utf8(text).decode() for text in texts]
        try:
            return [encoding.ids for encoding in self._inner.encode_batch_fast(whole, add_special_tokens=False)]
        except Exception as error:  # the library has no narrower type
            raise ValueError(f"the tokenizer cannot encode this text: {error}") from error

    def save(self, directory: Path, *, chat: bool = False) -> None:
        files.write_whole(directory / TOKENIZER, self._inner.to_str())
        super().save(directory, chat=chat)

    def _decode_text(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))

    def _stream_text(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        # Whether a token begins with a space can depend on there being one before it.
        seen = [token for token in after[-4:] if token < self._text_size]
        shown = len(self._decode_text(seen))
        for token in tokens:
            seen.append(token)
            if not (text := self._decode_text(seen)).endswith("\ufffd"):
                yield text[shown:]
                seen = seen[-4:]
                shown = len(self._decode_text(seen))
        yield self._decode_text(seen)[shown:]


def utf8(text: str) -> bytes:
    return text.encode(errors="replace")  # JSON can spell half of a surrogate pair


def report_losses(tokenizer: Tokenizer, texts: Sequence[str], report: Callable[[str], None]) -> None:
    """A user's tokenizer may drop the letters that it has never seen, or make them all one unknown token."""

    def letters(text: str) -> collections.Counter[str]:
        return collections.Counter(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))

    given = letters("".join(texts))
    lost = given - letters("".join(map(tokenizer.decode, tokenizer.encode_batch(texts))))
    if lost.total() > given.total() / 1000:
        examples = "".join(letter for letter, _ in lost.most_common(5))
        report(
            f"the tokenizer does not give back {lost.total() / given.total():.1%} of a sample's letters, such as "
            f"{examples!r}. The model cannot learn what is lost, and the losses will look better than they are"
        )


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> SubwordTokenizer:
    """A byte-level BPE of at most `vocab_size` tokens, controls included. A short text gives fewer."""
    if vocab_size < (least := 256 + len(Control)):
        raise ValueError(f"a vocabulary needs at least {least} tokens, for the bytes and controls, not {vocab_size}")
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(Control),
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator((utf8(text).decode() for text in texts), trainer)
    return SubwordTokenizer(inner)


def read_tokenizer(path: Path) -> SubwordTokenizer:
    """Reads a tokenizer.json, given the file or its folder."""
    file = path / TOKENIZER if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(f"there is no tokenizer at {file}")
    data = file.read_bytes()
    try:
        inner = tokenizers.Tokenizer.from_str(data.decode(files.encoding_of(data)))
    except Exception as error:  # the library has no narrower type
        raise ValueError(f"{file} is not a tokenizer.json of Hugging Face's `tokenizers`: {error}") from error
    if not inner.get_vocab_size():
        raise ValueError(f"the tokenizer in {file} has no tokens; train it first")
    return SubwordTokenizer(inner)


def load_tokenizer(directory: Path) -> Tokenizer:
    """The tokenizer of a run's folder. One that names none has the bytes."""
    if not (directory / VOCABULARY).exists():
        return ByteTokenizer()
    fields = files.read_versioned(directory / VOCABULARY, _VERSION, "text", "controls")
    tokenizer = ByteTokenizer() if fields["text"] == ByteTokenizer.kind else read_tokenizer(directory / TOKENIZER)
    if fields["controls"] != {control.spelling: tokenizer.control(control) for control in Control}:
        raise ValueError(f"{directory / VOCABULARY} was written for another tokenizer than the one beside it")
    return tokenizer


def is_for_chat(directory: Path) -> bool:
    path = directory / VOCABULARY
    return path.exists() and bool(files.read_versioned(path, _VERSION, "chat")["chat"])
