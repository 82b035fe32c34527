"""However sequences are packed, padded or cut into pieces, each gets what it would get alone."""

import copy
import random

import pytest
import torch
from model_cases import DEVICES, all_gradients, k3_model, precision, relative_error

from tercet.model import Cache
from tercet.model.latent_attention import _after_past


def padded(rows, device="cpu"):
    longest = max(1, *map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], device=device)


@pytest.mark.parametrize(("device", "limit"), DEVICES)
@pytest.mark.parametrize("seed", range(4))
def test_packed_documents_get_their_own_logits_and_gradients(device, limit, seed):
    draw = random.Random(seed)
    model = k3_model(device, seed, convolution_width=seed + 1)
    sizes = [[draw.choice([1, 2, 3, 9, 70]) for _ in range(count)] for count in (4, 1, 3)]
    rows = [[[draw.randrange(32) for _ in range(size)] for size in row] for row in sizes]
    tokens = padded([[token for document in row for token in document] for row in rows], device)
    documents = padded([[index % 2 for index, size in enumerate(row) for _ in range(size)] for row in sizes])
    lengths = list(map(sum, sizes))
    with precision(device):
        together = model(tokens, documents=documents, lengths=torch.tensor(lengths))
        alone = torch.cat([model(padded([document], device))[0] for row in rows for document in row])
    is_real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
    assert relative_error(together[is_real], alone) < limit
    assert not together[~is_real].any()
    weights = torch.randn_like(alone)
    gradients = [all_gradients(model, (logits * weights).sum()) for logits in (together[is_real], alone)]
    assert relative_error(*gradients) < 2 * limit


@torch.no_grad()
def test_documents_need_no_lengths():
    model, tokens = k3_model(), torch.randint(32, (2, 12))
    together = model(tokens, documents=torch.tensor([7] * 5 + [3] * 7).expand(2, -1))
    assert relative_error(together, torch.cat([model(tokens[:, :5]), model(tokens[:, 5:])], dim=1)) < 1e-4


@pytest.mark.parametrize(("device", "limit"), DEVICES)
@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_cached_pieces_of_any_lengths_agree_with_the_full_pass(device, limit, seed):
    draw = random.Random(seed)
    model = k3_model(device, seed, mla_every=2, mla_value_size=(16, 24, 32, 16)[seed], convolution_width=4 - seed)
    calls = [[3, 0, 9], [1, 1, 1], [1, 0, 1], [4, 4, 4], [130, 0, 2], [131, 131, 131], [0, 5, 70], [0, 0, 0]]
    draw.shuffle(calls)
    rows = [torch.randint(32, (sum(sizes),), device=device) for sizes in zip(*calls, strict=True)]
    cache = Cache()
    with precision(device):
        expected = [model(row[None])[0] for row in rows]
        for sizes in calls:
            spans = [slice(start, start + size) for start, size in zip(cache.lengths or [0] * 3, sizes, strict=True)]
            tokens = padded([row[span].tolist() for row, span in zip(rows, spans, strict=True)], device)
            logits = model(tokens, cache=cache, lengths=sizes)
            for row, size in enumerate(sizes):
                assert size == 0 or relative_error(logits[row, :size], expected[row][spans[row]]) < limit
    assert cache.lengths == list(map(len, rows))


def test_the_mask_for_a_piece_after_a_million_tokens_takes_no_memory():
    assert _after_past(32_768, 1 << 20).untyped_storage().nbytes() < 100


def test_gradients_flow_through_a_cache():
    model, tokens, cache = k3_model(), torch.randint(32, (2, 12)), Cache()
    pieces = torch.cat([model(piece, cache=cache) for piece in tokens.split([8, 1, 1, 2], 1)], 1)
    with torch.no_grad():
        model(tokens[:, :1], cache=cache)  # must not write over what the backward pass needs
    assert relative_error(*(all_gradients(model, x.square().sum()) for x in (pieces, model(tokens)))) < 1e-4


@pytest.mark.parametrize("fork", [copy.copy, copy.deepcopy, lambda cache: cache.select([0, 1])])
@torch.no_grad()
def test_a_forked_cache_goes_its_own_way(fork):
    model, tokens, cache = k3_model(), torch.randint(31, (2, 12)), Cache()
    with torch.inference_mode():
        for piece in tokens[:, :9].split([8, 1], 1):
            model(piece, cache=cache)
    model(tokens[:, 9:10], cache=cache)
    other = fork(cache)
    model(tokens[:, 10:11], cache=cache)
    model(tokens[:, 10:11] + 1, cache=other)
    logits = model(tokens[[1, 1, 0], 11:], cache=cache.select([1, 1, 0]))
    assert relative_error(logits, model(tokens)[[1, 1, 0], 11:]) < 1e-4


def test_a_batch_of_nothing_but_padding_has_zero_gradients():
    """A rank that has run out of data must still go through the experts with the others."""
    model, tokens = k3_model(), torch.zeros(2, 3, dtype=torch.long)
    assert not all_gradients(model, model(tokens, lengths=[0, 0], documents=tokens).sum()).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [1]}, "2 rows, but there are 1 lengths"),
        ({"lengths": [1, 4]}, "from 0 to 3"),
        ({"lengths": [-1, 3]}, "from 0 to 3"),
        ({"lengths": torch.ones(2, 3)}, "one integer for each row"),
        ({"documents": torch.zeros(3)}, "shaped like tokens"),
        ({"documents": torch.zeros(2, 3), "cache": Cache()}, "cannot go with documents"),
        ({"images": torch.zeros(1, 3, 28, 28)}, "takes no images"),
    ],
)
def test_a_bad_call_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        k3_model()(torch.zeros(2, 3, dtype=torch.long), **arguments)


@torch.no_grad()
def test_a_cache_refuses_other_rows_and_is_unharmed():
    model, tokens, cache = k3_model(), torch.randint(32, (2, 4)), Cache()
    model(tokens[:, :3], cache=cache)
    with pytest.raises(ValueError, match="holds 2 rows, but tokens has 1"):
        model(tokens[:1], cache=cache)
    with pytest.raises(ValueError, match="2 rows"):
        cache.select([2])
    assert relative_error(model(tokens[:, 3:], cache=cache), model(tokens)[:, 3:]) < 1e-4
