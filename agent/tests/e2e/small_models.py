"""Puts real models in build/models: chat models as 8-bit GGUF, and an embedder. As a script, takes their names."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import deserialize

FOLDER = Path(__file__).resolve().parents[3] / "build/models"
# The hub's name, llama.cpp's architecture, and its name for the tokenizer's splitting rule.
MODELS = {
    "granite-4.0-350m": ("ibm-granite/granite-4.0-350m", gguf.MODEL_ARCH.GRANITE, "dbrx"),
    "smollm2-135m": ("HuggingFaceTB/SmolLM2-135M-Instruct", gguf.MODEL_ARCH.LLAMA, "smollm"),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M-Instruct", gguf.MODEL_ARCH.LLAMA, "smollm"),
}


def write_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if "logits_scaling" in config:
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def write_vocabulary(writer, source, splitting):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    texts |= {number: token["content"] for number, token in added.items()}

    def kind(number):
        if number not in added:
            return gguf.TokenType.NORMAL
        return gguf.TokenType.CONTROL if added[number]["special"] else gguf.TokenType.USER_DEFINED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([texts[number] for number in range(len(texts))])
    writer.add_token_types([kind(number) for number in range(len(texts))])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)


def weights(source, config):
    """Yields each tensor in float32, laid out as llama.cpp's Llama expects it."""
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, stored in sorted(deserialize((source / "model.safetensors").read_bytes())):
        assert stored["dtype"] == "BF16", name
        values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        values = values.reshape(stored["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not a head's two halves
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate_proj", "up_proj"), np.split(values, 2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), values


def embedder_folder():
    target = FOLDER / "embedder"
    files = ["tokenizer.json", "onnx/model.onnx"]
    if not all((target / file).exists() for file in files):
        snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files, local_dir=target)
    return target


def gguf_file(name):
    target = FOLDER / f"{name}.gguf"
    if target.exists():
        return target
    repository, architecture, splitting = MODELS[name]
    source = Path(snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "model.safetensors"]))
    config = json.loads((source / "config.json").read_text())
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(name)
    write_shape(writer, config)
    write_vocabulary(writer, source, splitting)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for tensor, values in weights(source, config):
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(tensor, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.rename(target)


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        print(embedder_folder() if wanted == "embedder" else gguf_file(wanted))
