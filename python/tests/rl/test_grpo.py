import contextlib
import copy
import html
import json
import random
import statistics

import pytest
import torch
from rl_episodes import begin, save_small_model, take_turn

from tercet.rl import Reply, TercetPolicy, _grpo, _loop, _report, _training
from tercet.rl._grpo import Grpo, advantages
from tercet.rl._rollouts import Played


@pytest.fixture
def policy(tmp_path):
    torch.manual_seed(0)
    return TercetPolicy(save_small_model(tmp_path / "base"), max_tokens=1, seed=0)


def test_advantages_are_standard_scores_that_masked_episodes_do_not_move():
    rng = random.Random(0)
    for _ in range(100):
        rewards = [rng.random() for _ in range(rng.randint(2, 9))]
        scores = advantages(rewards)
        assert (statistics.fmean(scores), statistics.pstdev(scores)) == pytest.approx((0, 1), abs=1e-9)
        assert advantages([None, *rewards]) == [0, *scores]
    assert advantages([1, 1, None]) == advantages([None, None, None]) == [0, 0, 0]


def test_the_gradient_is_that_of_the_plain_formula(policy, monkeypatch):
    episodes = [begin("a"), begin("a longer one"), begin("masked")]
    for _ in range(2):
        take_turn(policy, episodes)
    episodes[2].failure = "the sandbox crashed"
    episodes, scores = [*episodes, episodes[0]], [0.01, -0.02, 5, 0.01]

    monkeypatch.setattr(_grpo, "TOKENS_PER_PASS", 30)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: torch.tensor(0.0))
    plain, grpo = copy.deepcopy(policy.model), Grpo(policy.model, 1e-3, kl=0.3)
    grpo._reference.head.weight.mul_(2)
    terms = []
    for episode, score in zip(episodes, scores, strict=True):
        tokens, mask = torch.tensor([episode.token_ids]), torch.tensor(episode.mask[1:])
        own, reference = (model(tokens)[0, :-1].log_softmax(-1) for model in (plain, grpo._reference))
        kl = torch.nn.functional.kl_div(reference, own, log_target=True, reduction="none").sum(-1)
        terms.append((0.3 * kl - score * own.gather(1, tokens[0, 1:, None])[:, 0])[mask])
    torch.cat(terms).mean().backward()

    assert grpo.step(episodes, scores)["logprob_gap"] < 1e-5
    for ours, expected in zip(policy.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad, atol=1e-5, rtol=1e-3)


class EvenTokens:
    """A simulated environment, which rewards an even token."""

    def __init__(self, policy, failure=None):
        self.policy, self.failure = policy, failure

    def play(self, tasks, group, seed):
        groups = [[begin(task.instruction) for _ in range(group)] for task in tasks]
        for episodes in groups:
            take_turn(self.policy, episodes)
            for episode in episodes:
                episode.failure = self.failure
                episode.reward = None if self.failure else float(episode.replies[0].token_ids[0] % 2 == 0)
        return Played(groups, {})


def improve(policy, rollouts, out, **options):
    options = _training.Options(batch_size=1, group=64, kl=0, **options)
    with (out / "episodes").open("w") as episodes, (out / "metrics").open("w") as metrics:
        _training._Run(policy, rollouts, options, out, episodes).improve([begin("x").task], metrics)


@pytest.mark.parametrize("shuffled", [False, True])
def test_reward_teaches_and_shuffled_reward_does_not(policy, tmp_path, shuffled):
    improve(policy, EvenTokens(policy), tmp_path, steps=20, learning_rate=0.01, shuffle_rewards=shuffled)
    trained = TercetPolicy(tmp_path)
    prompt = trained.act([begin("x")])[0].prompt_ids
    even = trained.model(torch.tensor([prompt]))[0, -1].softmax(-1)[::2].sum()
    assert even < 0.7 if shuffled else even > 0.8


def test_a_run_whose_sandboxes_all_fail_stops_and_has_learned_nothing(policy, tmp_path, capsys):
    before = copy.deepcopy(policy.model.state_dict())
    with pytest.raises(OSError, match="masked: the disk is full"):
        improve(policy, EvenTokens(policy, "the disk is full"), tmp_path, steps=10)
    assert capsys.readouterr().err.count("the disk is full") == 1
    torch.testing.assert_close(policy.model.state_dict(), before, atol=0, rtol=0)


def test_nothing_is_learned_before_rewards_differ(policy):
    episodes, before = [begin("x"), begin("y")], copy.deepcopy(policy.model.state_dict())
    take_turn(policy, episodes)
    _grpo.Grpo(policy.model, 0.01, kl=0.1).step(episodes, [0.0, 0.0])
    torch.testing.assert_close(policy.model.state_dict(), before, atol=0, rtol=0)


def test_an_interrupted_run_keeps_its_last_step_and_what_it_measured(policy, tmp_path, monkeypatch, capsys):
    class Interrupted(EvenTokens):
        def play(self, *arguments):
            if len(seen) == 4:  # an evaluation and three steps
                raise KeyboardInterrupt
            seen.append(super().play(*arguments))
            seen[-1].groups[0][0].reward = None
            return seen[-1]

    seen, summary, tasks = [], {}, [begin("x").task]
    monkeypatch.setattr(_training, "TercetPolicy", lambda *_, **__: policy)
    monkeypatch.setattr(_training, "_rollouts", lambda *_: contextlib.nullcontext(Interrupted(policy)))
    options = _training.Options(batch_size=1, group=32, heldout_samples=4)
    with pytest.raises(KeyboardInterrupt):
        _training.train(tmp_path, tasks, tasks, tmp_path / "out", options, torch.device("cpu"), summary)
    assert TercetPolicy(tmp_path / "out").model.head.weight.equal(policy.model.head.weight)
    assert (summary["rl_steps"], summary["heldout_masked"]["before"]) == (3, 1)
    assert "stopped after 3 steps: it was interrupted. Held-out success was" in _report._headline(summary)
    notes = capsys.readouterr().err
    assert "is not fine-tuned" in notes
    assert "1 of the 1 held-out tasks are also trained on" in notes


def test_the_report_keeps_a_transcript_as_text(monkeypatch):
    monkeypatch.setattr(_report, "_charts", lambda *_: [])
    markup = "</pre><script>alert(1)</script>"
    messages = [{"role": "user", "content": markup}, Reply.command(markup).message, {"role": "tool", "content": markup}]
    episode = {"reward": None, "failure": markup, "verdict": markup, "messages": messages}
    summary = {
        "rl_skipped": markup,
        "total_seconds": 1,
        "device": "",
        "samples": [{"before": episode, "after": episode}],
    }
    page = _report.page(summary, {})
    assert "<script" not in page
    assert page.count(html.escape(markup)) == 11


def test_without_sandboxes_the_loop_says_why_and_finishes_the_rest(tmp_path, monkeypatch, capsys):
    def missing(name):
        raise FileNotFoundError(f"{name} is not installed")

    monkeypatch.delenv("E2B_API_URL", raising=False)
    monkeypatch.setattr("tercet.native.program", missing)
    monkeypatch.setattr("tercet.train.report.plot_losses", lambda *_: None)
    monkeypatch.setattr("tercet.train.sampling.print_tokens", lambda *_: None)
    plan = _loop.Plan(pretrain_steps=1, finetune_steps=1, heldout_tasks=2, rl=_training.Options(steps=1))
    _loop.run(tmp_path, plan, torch.device("cpu"), [json.__doc__])
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["version"], summary["heldout_success_before"], summary["heldout_success_after"]) == (1, None, None)
    assert summary["rl_skipped"] == "tercet-sandbox is not installed"
    assert summary["rl_skipped"] in capsys.readouterr().err
    assert all(title in (tmp_path / "report.html").read_text() for title in ("Pretraining loss", "Expert load"))
    assert TercetPolicy(tmp_path, max_tokens=1).act([begin("x")])
