import math
import random

import numpy as np
import pytest

from tercet.train.batches import IGNORED, Example, batch_of, shuffled
from tercet.train.corpus import Corpus, write_corpus
from tercet.train.sampling import printable
from tercet.train.tokenizer import ByteTokenizer, train_tokenizer

END_OF_TEXT = 0xFF
NUMBERS = "".join(f"<{number}>" for number in range(20_000))


def corpus_of(folder, documents, context=64):
    write_corpus(folder, documents, lambda _: ByteTokenizer())
    return Corpus(folder, context)


@pytest.mark.parametrize("seed", range(6))
def test_each_byte_is_either_trained_on_or_held_out(tmp_path, seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices("abé世", k=draw.randrange(100, 10 ** (3 + seed % 3)))) for _ in range(3)]
    corpus = corpus_of(tmp_path, [texts[0], iter([" ", "\n"]), iter(texts[1:]), " \n"])
    everything = b"".join(bytes([END_OF_TEXT]) + text.encode() for text in (texts[0], texts[1] + texts[2]))
    stored = corpus.training.tobytes() + corpus.held_out.tobytes()
    assert sorted(stored.replace(b"\xff", b"")) == sorted(everything.replace(b"\xff", b""))
    assert len(stored) == corpus.training_bytes + corpus.held_out_bytes
    assert len(corpus.held_out) == pytest.approx(len(everything) / 10, rel=0.05)


def test_no_two_documents_meet_where_the_held_out_text_is_cut_out(tmp_path):
    corpus = corpus_of(tmp_path, [chr(ord("a") + number % 26) * 333 for number in range(300)])
    for part in (corpus.training, corpus.held_out):
        assert {len(set(document)) for document in part.tobytes().split(b"\xff") if document} == {1}


def test_held_out_text_is_unseen_and_comes_from_all_parts(tmp_path):
    corpus = corpus_of(tmp_path, [NUMBERS])
    held_out = [int(piece) for piece in corpus.held_out.tobytes().split(b"><")[1:-1:50] if piece.isdigit()]
    assert min(held_out) < 5_000
    assert max(held_out) > 15_000
    assert not any(f"<{number}>".encode() in corpus.training.tobytes() for number in held_out)


def test_a_tokenizer_sees_no_held_out_text_and_loses_none(tmp_path):
    draw, seen = random.Random(0), []
    texts = ["".join(draw.choices(alphabet, k=15_000)) for alphabet in ("ab é\n", "世界🙂", "<|end_of_text|>")]
    (tmp_path / "bytes").mkdir()
    expected = corpus_of(tmp_path / "bytes", texts)
    tokenizer = write_corpus(tmp_path, texts, lambda sample: seen.extend(sample) or train_tokenizer(seen, 320))
    corpus = Corpus(tmp_path, 64)
    assert "".join(seen).encode() == expected.training.tobytes().replace(b"\xff", b"")
    assert len(corpus.training) < len(expected.training) / 1.5
    for tokens, data in ((corpus.training, expected.training), (corpus.held_out, expected.held_out)):
        assert tokenizer.decode(tokens.tolist()) == ByteTokenizer().decode(data.tolist())


def test_the_baseline_of_four_equally_common_bytes_is_two_bits(tmp_path):
    assert corpus_of(tmp_path, ["abcd" * 50_000]).frequency_loss(256) == pytest.approx(math.log(4), abs=0.01)


def test_the_shortest_text_gives_windows_and_a_shorter_one_is_refused(tmp_path):
    corpus = corpus_of(tmp_path, ["a" * 99 + "b"], context=128)
    assert len(corpus.training_example(3, 0).tokens) == 91
    assert math.isfinite(corpus.frequency_loss(256))
    with pytest.raises(ValueError, match="holds 99 bytes"):
        corpus_of(tmp_path, ["a" * 99])


def test_a_pass_over_the_text_learns_no_token_twice(tmp_path):
    corpus = corpus_of(tmp_path, [NUMBERS[:5000]], context=32)
    text, count = corpus.training.tobytes(), len(corpus.training) // 32 - 1
    starts = [text.index(bytes(corpus.training_example(i, 7).tokens.tolist())) for i in range(2 * count)]
    for one_pass in (starts[:count], starts[count:]):
        assert set(np.diff(sorted(one_pass))) == {32}
        assert one_pass != sorted(one_pass)
    assert starts[:count] != starts[count:]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 255])
def test_each_epoch_is_a_permutation(count):
    for epoch in range(3):
        assert sorted(shuffled(epoch * count + index, count, 5) for index in range(count)) == list(range(count))


def test_a_cut_file_of_tokens_is_refused(tmp_path):
    corpus_of(tmp_path, [NUMBERS])
    (tmp_path / "training.bin").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"training\.bin is damaged"):
        Corpus(tmp_path, 64)


def test_a_batch_marks_documents_padding_and_what_is_learned():
    packed = Example(np.array([1, 2, 9, 3, 4]))
    masked = Example(np.array([5, 6, 7]), np.array([False, False, True]))
    batch = batch_of([packed, masked], end_of_text=9)
    assert batch.inputs.tolist() == [[1, 2, 9, 3], [5, 6, 0, 0]]
    assert batch.targets.tolist() == [[2, 9, 3, 4], [IGNORED, 7, IGNORED, IGNORED]]
    assert batch.documents.tolist() == [[0, 0, 1, 1], [0, 0, 0, 0]]
    assert batch.lengths == [4, 2]


def test_a_sample_is_whole_characters_without_terminal_controls():
    tokens = [*"é世\n\x1b[2J".encode(), 0xC3, *b"x"]
    assert "".join(map(printable, ByteTokenizer().stream(tokens))) == "é世\n\ufffd[2J\ufffdx"
