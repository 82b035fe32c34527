import json
import shutil

import pytest
import tokenizers
import torch
from torch.nn import functional
from train_runs import losses, summary, tercet

from tercet.model import Config, LanguageModel, export_kimi_linear, load, preset, save
from tercet.train import chat, sampling, stages
from tercet.train.base_model import read_base
from tercet.train.conversations import Conversations, read_conversations, write_conversations
from tercet.train.settings import Settings
from tercet.train.tokenizer import ByteTokenizer, SubwordTokenizer, load_tokenizer, report_losses

pytestmark = pytest.mark.usefixtures("quick")

CALL = {"id": "a", "type": "function", "function": {"name": "sh", "arguments": '{"c": "ls"}'}}
CHATS = [
    {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "héllo"}]},
    {
        "messages": [
            {"role": "user", "content": "list"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "f"},
            {"role": "assistant", "content": "f"},
        ]
    },
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in CHATS)


def stored(folder, content, encoding="utf-8", context=100):
    (folder / "chat.jsonl").write_bytes(content.encode(encoding))
    reports = []
    records = read_conversations(folder / "chat.jsonl", reports.append)
    write_conversations(folder, records, ByteTokenizer(), context, reports.append)
    return Conversations(folder), reports


def texts(examples):
    return [ByteTokenizer().decode(example.tokens.tolist()) for example in examples]


def test_a_fine_tuned_model_answers_and_calls_tools(tmp_path, whole_run, capsys):
    (tmp_path / "chat.jsonl").write_text(JSONL)
    flags = ("--steps", "40", "--batch-size", "2", "--learning-rate", "0.02", "--device", "cpu")
    assert tercet("finetune", whole_run, "--data", tmp_path / "chat.jsonl", *flags, "--out", tmp_path / "run") == 0
    capsys.readouterr()
    for prompt, reply in (("hi", "héllo"), ("list", "<|call|>sh<|key|>c<|string|>ls")):
        assert tercet("generate", tmp_path / "run", prompt, "--temperature", "0", "--device", "cpu") == 0
        assert capsys.readouterr().out == reply + "\n"
    assert tercet("generate", tmp_path / "run", "list", "--no-chat", "--max-tokens", "1") == 0
    assert capsys.readouterr().out.startswith("list")


def test_the_loss_is_the_bases_on_the_assistants_tokens_alone(tmp_path, whole_run):
    stages.finetune(tmp_path, whole_run, CHATS, Settings(steps=1, batch_size=2), device=torch.device("cpu"))
    model, tokenizer, each = load(whole_run), load_tokenizer(whole_run), []
    for record in CHATS:
        tokens, mask = map(torch.tensor, chat.encode(tokenizer, record["messages"]))
        each.append(functional.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")[mask[1:]])
    assert losses(tmp_path) == [pytest.approx(torch.cat(each).mean().item(), rel=1e-5)]


def test_a_bare_checkpoint_over_bytes_is_fine_tuned(tmp_path):
    torch.manual_seed(0)
    base = save(LanguageModel(Config(width=16, layers=1)), tmp_path / "base")
    chats = [
        {"messages": [{"role": "user", "content": str(n)}, {"role": "assistant", "content": "ok"}]} for n in range(40)
    ]
    stages.finetune(tmp_path / "run", base, chats, Settings(steps=5), device=torch.device("cpu"))
    assert summary(tmp_path / "run")["heldout_loss"] < summary(tmp_path / "run")["heldout_loss_before"]


def test_a_model_without_its_tokenizer_is_refused(tmp_path, whole_run, capsys):
    shutil.copy(whole_run / "model.safetensors", tmp_path)
    assert tercet("finetune", tmp_path, "--data", tmp_path, "--out", tmp_path / "run") == 1
    assert "has 384 tokens, and no tokenizer.json or vocabulary.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("\ufeff" + JSONL.replace("\n", "\r\n"), "utf-8"),
        (JSONL, "utf-16"),
        (json.dumps(CHATS), "utf-8"),
        (json.dumps(CHATS, indent=2), "utf-8-sig"),
        ("[" + ",\n".join(map(json.dumps, CHATS)) + "]", "utf-8"),
        ("\n\n".join(json.dumps(record, indent=1) for record in CHATS), "utf-8"),
        (JSONL.replace('"role"', '"weight": NaN, "tool_calls": NaN, "role"', 2), "utf-8"),
        ("\n \n" + JSONL.replace("}\n", "} \n\n").rstrip(), "utf-8"),
        (JSONL.replace('{"messages"', '{"id": 1, "tools": null, "Messages"'), "utf-8"),
        ("".join(json.dumps(record["messages"]) + "\n" for record in CHATS), "utf-8"),
        ("".join(json.dumps({"messages": json.dumps(record["messages"])}) + "\n" for record in CHATS), "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, content, encoding):
    conversations, reports = stored(tmp_path, content, encoding)
    assert sorted(texts(conversations.training_example(index, 0) for index in range(2))) == [
        "<|user|>hi<|end|><|assistant|>héllo<|end|>",
        "<|user|>list<|end|><|assistant|><|call|>sh<|key|>c<|string|>ls<|end|><|tool|>f<|end|><|assistant|>f<|end|>",
    ]
    assert reports == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "Expecting value"),
        ('{"conversations": []}', 'no "messages", but'),
        ('{"messages": [{"role": "bot"}]}', "message 1: the role"),
        (json.dumps([{"role": "assistant", "content": "x" * 200}]), "202 tokens, and the limit is 100"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ValueError, match=rf"chat\.jsonl, line 3: .*{cause}"):
        stored(tmp_path, JSONL + line)


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ('\n[\n{"messages": []},\n\n{"messages": }]', "line 5: Expecting value"),
        ('\n[\n{"messages": []},\n{"messages": [1]}]', "line 2, item 2: message 1"),
        ('{\n"messages": []}\n\n{\n"messages": [1]}', "line 4: message 1"),
    ],
)
def test_a_fault_in_indented_json_is_placed(tmp_path, content, place):
    with pytest.raises(ValueError, match=place):
        stored(tmp_path, content)


def test_generate_puts_tools_and_a_system_message_before_the_prompt(tmp_path, whole_run, monkeypatch):
    prompts = []
    monkeypatch.setattr(sampling, "generate", lambda _, prompt, **__: prompts.append(prompt) or ())
    (tmp_path / "tools.json").write_text(json.dumps([{"type": "function", "function": {"name": "sh"}}], indent=2))
    assert tercet("generate", whole_run, "hi", "--system", "Be brief", "--tools", tmp_path / "tools.json") == 0
    assert load_tokenizer(whole_run).decode(prompts[0]) == (
        '<|tools|>[{"name":"sh"}]<|end|><|system|>Be brief<|end|><|user|>hi<|end|><|assistant|>'
    )


def test_a_conversation_without_an_answer_is_reported(tmp_path):
    unanswered = json.dumps({"messages": CHATS[0]["messages"][:1]})
    conversations, reports = stored(tmp_path, JSONL + unanswered)
    assert len(conversations.training) == 2
    assert reports == [
        f"left out: 1 without an assistant's message to learn; the first is {tmp_path}/chat.jsonl, line 3"
    ]
    with pytest.raises(ValueError, match="no conversation with an assistant's message"):
        stored(tmp_path, unanswered)


def test_no_copy_of_a_held_out_conversation_is_trained_on(tmp_path):
    lines = [json.dumps([{"role": "assistant", "content": str(n % 100)}]) for n in range(300)]
    conversations, _ = stored(tmp_path, "\n".join(lines))
    held_out = set(texts(conversations.held_out_examples()))
    training = texts(conversations.training_example(index, 0) for index in range(len(conversations.training)))
    assert (len(held_out), len(training)) == (5, 285)
    assert held_out.isdisjoint(training)


def letters_only():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abcdefghijklmnopqrstuvwxyzé")}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return inner


@pytest.mark.parametrize(("vocab_size", "write"), [(27, export_kimi_linear), (100, save)])
def test_a_kimi_linear_with_its_own_tokenizer_is_fine_tuned(tmp_path, capsys, vocab_size, write):
    sizes = {"width": 32, "layers": 2, "mla_every": 2, "kda_heads": 1, "kda_head_size": 16, "mla_heads": 1}
    sizes |= {"feed_forward_width": 32, "experts": 4, "experts_per_token": 2, "expert_width": 16}
    model, base = LanguageModel(preset("kimi-linear", vocab_size=vocab_size, **sizes)), tmp_path / "base"
    write(model, base)
    (tmp_path / "chat.jsonl").write_text(JSONL)
    command = ("finetune", base, "--data", tmp_path / "chat.jsonl", "--steps", "3", "--out", tmp_path / "run")
    assert tercet(*command) == 1
    assert "put its tokenizer.json there" in capsys.readouterr().err
    letters_only().save(str(base / "tokenizer.json"))
    tokens = torch.arange(27)[None]
    torch.testing.assert_close(read_base(base)[0](tokens)[..., :27], model(tokens)[..., :27])
    assert tercet(*command, "--device", "cpu") == 0
    assert tercet("generate", tmp_path / "run", "hi", "--max-tokens", "2", "--device", "cpu") == 0


def test_a_tokenizer_that_drops_letters_is_reported():
    reports = []
    report_losses(SubwordTokenizer(letters_only()), ["héllo"], reports.append)
    report_losses(SubwordTokenizer(letters_only()), ["hi", "да"], reports.append)
    assert len(reports) == 1
    assert "50.0%" in reports[0]


def test_other_names_for_a_conversations_parts_are_read_and_unknown_ones_reported(tmp_path):
    calls = [{"name": "sh", "arguments": {"c": None, "city": None}}, {"name": "time"}]
    record = {
        "system": "Be terse",
        "tools": [{"name": "sh", "input_schema": {"properties": {"c": {}, "city": None}}}],
        "messages": [
            {"role": "assistant", "content": "", "thinking": "hm", "toolCalls": calls, "mood": "calm"},
            {"role": "tool", "name": "time", "content": "noon"},
            {"role": "tool", "name": "sh", "content": "f"},
            {"role": "assistant", "content": "", "refusal": "No"},
            {"role": "assistant", "content": "unlearned", "train": False},
        ],
    }
    conversations, reports = stored(tmp_path, json.dumps(record), context=200)
    assert texts([conversations.training_example(0, 0)]) == [
        '<|tools|>[{"name":"sh","parameters":{"properties":{"c":{}}}}]<|end|><|system|>Be terse<|end|>'
        "<|assistant|><|think|>hm<|answer|><|call|>sh<|key|>c<|json|>null<|call|>time<|end|>"
        "<|tool|>f<|end|><|tool|>noon<|end|><|assistant|>No<|end|>"
    ]
    assert [report.split(",")[0] for report in reports] == ['a message\'s field "mood" is ignored']
    assert "null argument is learned" in "".join(stored(tmp_path, json.dumps(record["messages"]), context=200)[1])
    del record["messages"][2]
    with pytest.raises(ValueError, match="the call of sh has no result"):
        stored(tmp_path, json.dumps(record), context=200)
