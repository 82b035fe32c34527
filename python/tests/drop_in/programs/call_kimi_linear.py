"""Runs transformers' Kimi Linear as it comes, then on its own PyTorch path. Arguments: a device, a file to save."""

import inspect
import sys

import torch
from transformers.models.kimi_linear import modeling_kimi_linear as kimi

device = sys.argv[1]
torch.manual_seed(0)
config = kimi.KimiLinearConfig(
    vocab_size=64,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=4,
    layer_types=["linear_attention"] * 3 + ["full_attention"],
    linear_num_heads=2,
    linear_head_dim=128 if device == "cuda" else 32,
    num_attention_heads=2,
    num_key_value_heads=2,
    kv_lora_rank=32,
    # Each token takes every expert, so that rounding cannot change its choice.
    num_local_experts=2,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
)
model = kimi.KimiLinearForCausalLM(config).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
for name, parameter in model.named_parameters():
    if name.endswith("conv1d.weight"):  # as it starts, it all but silences KDA
        torch.nn.init.uniform_(parameter, -1, 1)
tokens = torch.randint(64, (2, 72), device=device)


def run():
    output = model(tokens, labels=tokens, use_cache=False)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()))
    cache, pieces = None, []
    with torch.no_grad():
        for piece in tokens.split([67, 3, 1, 1], dim=1):
            step = model(piece, past_key_values=cache, use_cache=True)
            cache = step.past_key_values
            pieces.append(step.logits)
    return {
        "logits": output.logits.detach(),
        "gradients": torch.cat([gradient.flatten() for gradient in gradients]),
        "prefilled": torch.cat(pieces[:2], dim=1),
        "decoded": torch.cat(pieces[2:], dim=1),
    }


results = run()
for name in ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"):
    setattr(kimi, name, inspect.unwrap(getattr(kimi, name)))
torch.save((results, run()), sys.argv[2])
