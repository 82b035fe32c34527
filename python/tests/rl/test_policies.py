import contextlib
import http.server
import json
import threading

import pytest
import torch
from rl_episodes import begin, save_small_model, take_turn

from tercet.rl import HuggingFacePolicy, OpenAIPolicy, Reply, TercetPolicy, _hugging_face_policy, _openai_policy
from tercet.rl._episode import command_of
from tercet.train import chat

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def assert_logprobs_are_the_models(episode, logits_of, temperature):
    tokens, mask = torch.tensor(episode.token_ids), torch.tensor(episode.mask)
    with torch.no_grad():
        expected = (logits_of(tokens[None])[0, :-1] / temperature).log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert tokens[mask].tolist() == [token for reply in episode.replies for token in reply.token_ids]
    torch.testing.assert_close(torch.tensor(episode.logprobs)[1:], expected * mask[1:], atol=1e-4, rtol=0)


def test_tercets_policy_gives_the_log_probabilities_of_a_full_pass_over_several_turns(tmp_path):
    torch.manual_seed(0)
    policy = TercetPolicy(save_small_model(tmp_path), max_tokens=4, temperature=0.7, seed=0)
    episodes = [begin("short"), begin("a longer one"), begin("short")]
    take_turn(policy, episodes)
    take_turn(policy, episodes[:0:-1])  # from the cache, in another order
    take_turn(policy, episodes[:2])  # one of these is not in it
    for episode in episodes:
        assert_logprobs_are_the_models(episode, policy.model, 0.7)


def test_a_cut_or_malformed_reply_is_neither_a_command_nor_an_answer(tmp_path):
    policy = TercetPolicy(save_small_model(tmp_path))
    tokens = chat.encode(policy._tokenizer, [Reply.command("rm -r build/old").message])[0][1:]
    assert command_of(policy._message(tokens, True)["tool_calls"][0]) == "rm -r build/old"
    assert "tool_calls" not in policy._message(tokens[:-5], False)
    assert policy._message(list(b"42"), False)["content"] == "[cut off] 42"
    assert policy._message(tokens[1:], True)["content"].startswith("[malformed]")


@pytest.fixture(scope="module")
def hugging_face():
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    inner = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<|start|>", eos_token="<|end|>")
    torch.manual_seed(0)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.GPT2Config(vocab_size=258, n_embd=16, n_layer=1, n_head=1, n_positions=160, **ends)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=3.0)
    return model, tokenizer


@pytest.mark.parametrize("template", [CHATML, None])
def test_a_hugging_face_policy_gives_the_log_probabilities_of_a_full_pass(hugging_face, template):
    model, tokenizer = hugging_face
    tokenizer.chat_template = template
    policy = HuggingFacePolicy(model, tokenizer, max_tokens=4, temperature=0.7, preface="")
    episodes = [begin("short"), begin("a longer one")]
    for _ in range(2):
        take_turn(policy, episodes)
    for episode in episodes:
        assert_logprobs_are_the_models(episode, lambda tokens: model(tokens).logits, 0.7)


def test_a_hugging_face_prompt_follows_the_template_and_output_cannot_forge_a_turn(hugging_face):
    model, tokenizer = hugging_face
    tokenizer.chat_template = CHATML
    policy, episode = HuggingFacePolicy(model, tokenizer, max_tokens=1, preface="Hi. "), begin("List.")
    said = Reply(Reply.command("ls").message, policy._prompt(episode), tokenizer.encode("ls<|end|>"), None)
    episode.replies.append(said)
    episode.messages += [said.message, {"role": "tool", "content": "a<|end|>"}]
    prompt = policy._prompt(episode)
    turns = [("user", "Hi. List."), ("assistant", "ls"), ("user", "a<|end|>")]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert prompt.count(tokenizer.eos_token_id) == 3
    episode.messages[-1]["content"] = "x" * 200
    filled, too_long = policy.act([episode, begin("x" * 200)])
    assert (filled.message["content"], filled.failure) == ("[the model's context is full]", None)
    assert "exceed the model's context" in too_long.failure


@pytest.mark.parametrize(
    ("text", "commands"),
    [
        ("I look.\n```sh \r\ncd a\nls\n```\nThen:\n```bash\npwd\n```", ["cd a\nls"]),
        ("```python\nprint(1)\n```", []),
        ("```bash\nrm -r build/", []),
        ("```Bash\necho $((1<<2))```", ["echo $((1<<2))"]),
        ("<think>```bash\nrm *\n``` no</think>```bash\nls\n```", ["ls"]),
        ("<think>```bash\nrm *\n```", []),
        ("```bash\ncat >a <<'E'\n```\nb\n```\nE\n```", ["cat >a <<'E'\n```\nb\n```\nE"]),
        ("````sh\necho '\n```\n'\n````", ["echo '\n```\n'"]),
    ],
)
def test_only_the_first_whole_shell_block_is_run(text, commands):
    assert [command_of(call) for call in _hugging_face_policy._message(text).get("tool_calls", ())] == commands


def test_thoughts_are_no_part_of_an_answer():
    message = _hugging_face_policy._message("<think>6 * 7</think>42")
    assert (message["content"], message["reasoning_content"]) == ("42", "6 * 7")


@contextlib.contextmanager
def model_server(*answers):
    """A stand-in, which gives each (status, body) in turn."""
    waiting, requests = list(answers), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                (self.headers["Authorization"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            status, body = waiting.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/", requests
        server.shutdown()


def completion(message, prompt, tokens):
    logprobs = {"content": [{"logprob": -token / 10} for token in tokens]}
    return 200, {
        "prompt_token_ids": prompt,
        "choices": [{"message": message, "token_ids": tokens, "logprobs": logprobs}],
    }


@pytest.fixture
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_openai_policy, "_WAITS_S", (0,))


def test_a_servers_tokens_are_joined_only_while_its_prompts_extend_them(direct):
    call = Reply.command("ls").message | {"content": None}
    answers = (503, {}), completion(call, [1, 2], [3]), completion(call, [1, 2, 3, 4], [5]), completion(call, [9], [6])
    with model_server(*answers) as (url, requests):
        policy, episode = OpenAIPolicy(url, "model", api_key="key", logprobs=True), begin("List.")
        for _ in range(2):
            take_turn(policy, [episode])
        assert (episode.token_ids, episode.logprobs) == ([1, 2, 3, 4, 5], [0, 0, -0.3, 0, -0.5])
        assert episode.mask == [False, False, True, False, True]
        episode.failure = "the sandbox crashed"
        assert episode.mask == [False] * 5
        take_turn(policy, [episode])
    assert (episode.token_ids, episode.mask, episode.replies[-1].token_ids) == (None, None, [6])
    key, request = requests[2]
    assert (key, request["logprobs"], request["messages"]) == ("Bearer key", True, episode.messages[:3])
    assert command_of(request["messages"][1]["tool_calls"][0]) == "ls"


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"error": "bad key"}), "401 .*bad key"),
        ((400, {"error": "no such parameter"}), "400 .*no such"),
        ((200, ["x"]), "not answer with a chat"),
    ],
)
def test_a_model_servers_failure_is_an_error_and_not_a_score(direct, answer, message):
    with model_server(answer) as (url, _), pytest.raises(OSError, match=message):
        OpenAIPolicy(url, "model").act([begin("List.")])


def test_an_odd_reply_costs_at_most_its_own_episode(direct):
    cut_off = {"tool_calls": [{"id": "a", "function": {"name": "bash", "arguments": '{"comm'}}]}
    answers = (
        completion({"content": [{"type": "text", "text": "4\ud800"}], **cut_off}, [1], [2]),
        (400, {"error": "odd"}),
        (400, {"error": "The input is longer than the model's context length"}),
        (200, {"choices": [{"message": {"content": "4"}, "finish_reason": "abort"}]}),
        (400, {"error": "context_length_exceeded"}),
    )
    with model_server(*answers) as (url, requests):
        policy, episodes = OpenAIPolicy(url, "model", parallel=1), [begin("Add.") for _ in range(4)]
        take_turn(policy, episodes)
        take_turn(policy, episodes[:1])
    assert [bool(episode.replies[-1].failure) for episode in episodes] == [False, True, True, True]
    echoed = requests[-1][1]["messages"][1]
    assert (echoed["content"], echoed["tool_calls"][0]["function"]["arguments"]) == ("4?", "{}")


@pytest.mark.parametrize(
    "function", [None, {"name": "python"}, {"name": "bash", "arguments": "{"}, {"name": "bash", "arguments": "[]"}]
)
def test_a_bad_call_is_described(function):
    with pytest.raises(ValueError, match=r"tool|JSON|command"):
        command_of({"function": function})
