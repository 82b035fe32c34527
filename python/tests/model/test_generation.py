import pytest
import torch
from model_cases import k3_model

from tercet.model import Cache, generate, generate_batch

PROMPTS = [[1, 2, 3], [4], [1, 2, 3], [5, 6, 7, 8, 9, 10], []]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("temperature", [0, 0.7])
@torch.no_grad()
def test_several_turns_have_the_log_probabilities_of_the_full_pass(temperature):
    model, cache, generator, stop = k3_model(), Cache(), seeded(), set(range(0, 32, 4))
    histories, limits, endings = [[] for _ in PROMPTS], [6, 6, 2, 0, 6], set()
    for prompts in (PROMPTS, PROMPTS[::-1], PROMPTS):
        completions = generate_batch(
            model, prompts, max_tokens=limits, stop=stop, temperature=temperature, generator=generator, cache=cache
        )
        for history, prompt, limit, completion in zip(histories, prompts, limits, completions, strict=True):
            tokens = completion.tokens
            history.extend(prompt + tokens)
            if not prompt or not limit:
                assert tokens == []
                continue
            assert not stop & set(tokens[:-1])
            assert completion.stopped == (tokens[-1] in stop)
            assert len(tokens) == limit or (completion.stopped and len(tokens) < limit)
            endings.add(completion.stopped)
            logits = model(torch.tensor([history]))[0, -len(tokens) - 1 : -1]
            expected = (logits / (temperature or 1)).log_softmax(-1)[range(len(tokens)), tokens]
            assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
            assert temperature > 0 or logits.argmax(-1).tolist() == tokens
        assert cache.lengths == list(map(len, histories))
    assert endings == {False, True}


def test_greedy_batches_agree_with_single_sequences():
    model = k3_model()
    completions = generate_batch(model, PROMPTS[:4], max_tokens=5, temperature=0)
    assert [c.tokens for c in completions] == [
        list(generate(model, p, max_tokens=5, temperature=0)) for p in PROMPTS[:4]
    ]


@torch.no_grad()
def test_samples_follow_the_distribution():
    model, count = k3_model(), 4000
    completions = generate_batch(model, [[1, 2]] * count, max_tokens=1, temperature=0.5, generator=seeded())
    seen = torch.tensor([completion.tokens[0] for completion in completions]).bincount(minlength=32)
    expected = count * (model(torch.tensor([[1, 2]]))[0, -1] / 0.5).softmax(-1)
    assert ((seen - expected) ** 2 / expected).sum() < 61  # chi-squared with 31 degrees of freedom, at 0.999


def test_a_seed_fixes_a_row_whenever_the_others_end():
    model = k3_model()
    first, second, other = (
        generate_batch(model, PROMPTS[:3], max_tokens=limits, generator=seeded(seed))[2].tokens
        for limits, seed in (([8, 8, 8], 1), ([1, 3, 8], 1), ([8, 8, 8], 2))
    )
    assert first == second != other


def test_equal_prompts_are_prefilled_once_and_finished_rows_drop_out():
    model, sizes = k3_model(), []
    model.embedding.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    generate_batch(model, [[1, 2, 3]] * 4, max_tokens=[1, 1, 2, 4])
    assert sizes == [3, 4, 2, 1]


def test_bad_calls_are_named():
    model = k3_model()
    assert generate_batch(model, [], max_tokens=1) == []
    with pytest.raises(ValueError, match="max_tokens"):
        generate_batch(model, [[1], [2]], max_tokens=[1])
    with pytest.raises(ValueError, match="temperature"):
        generate_batch(model, [[1]], max_tokens=1, temperature=float("nan"))
    model.head.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        generate_batch(model, [[1]], max_tokens=1)
