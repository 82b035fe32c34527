import math
import random

import pytest
import torch

from tercet.train.corpus import END_OF_TEXT, Corpus
from tercet.train.sampling import printable


@pytest.mark.parametrize("seed", range(6))
def test_each_byte_is_either_trained_on_or_held_out(seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices("abé世", k=draw.randrange(100, 10 ** (3 + seed % 3)))) for _ in range(3)]
    corpus = Corpus.from_documents([*texts, " \n"])
    everything = b"".join(bytes([END_OF_TEXT]) + text.encode() for text in texts)
    assert sorted(corpus.training.tolist() + corpus.held_out.tolist()) == sorted(everything)
    assert len(corpus.held_out) == pytest.approx(len(everything) / 10, rel=0.05)


def test_held_out_text_is_unseen_and_comes_from_all_parts():
    corpus = Corpus.from_documents(["".join(f"<{number}>" for number in range(20_000))])
    training = bytes(corpus.training.tolist())
    held_out = [int(piece) for piece in bytes(corpus.held_out.tolist()).split(b"><")[1:-1:50] if piece.isdigit()]
    assert min(held_out) < 5_000
    assert max(held_out) > 15_000
    assert not any(f"<{number}>".encode() in training for number in held_out)


def test_the_baseline_of_four_equally_common_bytes_is_two_bits():
    corpus = Corpus.from_documents(["abcd" * 50_000])
    assert corpus.frequency_bits_per_byte(corpus.held_out_windows(8, 64)) == pytest.approx(2, abs=0.01)


def test_the_shortest_text_gives_windows_and_a_shorter_one_is_refused():
    corpus = Corpus.from_documents(["a" * 99 + "b"])
    assert corpus.training_windows(4, 128, torch.Generator()).shape == (4, 91)
    assert math.isfinite(corpus.frequency_bits_per_byte(corpus.held_out_windows(8, 128)))
    with pytest.raises(ValueError, match="holds 99 bytes"):
        Corpus.from_documents(["a" * 99])


def test_a_sample_is_whole_characters_without_terminal_controls_up_to_the_end_of_text():
    tokens = [*"é世\n\x1b[2J".encode(), 0xC3, *b"x", END_OF_TEXT, *b"next"]
    assert "".join(printable(tokens)) == "é世\n\ufffd[2J\ufffdx"
