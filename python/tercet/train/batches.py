"""Examples, their order, and batches of them. The order is a function of the seed, so a run resumes by its step."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

IGNORED = -100  # a target without a loss


class Example(NamedTuple):
    tokens: NDArray[np.int64]
    is_learned: NDArray[np.bool_] | None = None  # for each token; None is all


class Examples(Protocol):
    @property
    def longest(self) -> int:
        """The most tokens that the model reads of one example."""

    def training_example(self, index: int, seed: int) -> Example:
        """Of an endless sequence, which visits all examples before it repeats one."""

    def held_out_examples(self) -> list[Example]: ...


class Batch(NamedTuple):
    """All are [examples, length], padded on the right."""

    inputs: Tensor
    targets: Tensor
    documents: Tensor  # changes where a document begins
    lengths: list[int]


def batch_of(examples: Sequence[Example], end_of_text: int) -> Batch:
    inputs, targets = [], []
    for tokens, is_learned in examples:
        inputs.append(torch.from_numpy(tokens[:-1]))
        targets.append(torch.from_numpy((tokens if is_learned is None else np.where(is_learned, tokens, IGNORED))[1:]))
    padded = pad_sequence(inputs, batch_first=True)
    return Batch(
        padded,
        pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        (padded == end_of_text).cumsum(1),
        [len(row) for row in inputs],
    )


def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


def draw(*key: object) -> int:
    """64 random bits that depend on the key alone, in every release of every library."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def shuffled(index: int, count: int, seed: int) -> int:
    """Item `index` of one permutation of range(count) after another, without holding any: a Feistel network."""
    epoch, value = divmod(index, count)
    bits = (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(value, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ draw(seed, epoch, turn, right) % (1 << bits)
        if (value := left << bits | right) < count:
            return value
