"""Trains and decodes FLA's KimiDeltaAttention, then repeats it in PyTorch. Arguments: a device, a file to save."""

import sys

import fla.layers.kda
import torch
from fla.layers import KimiDeltaAttention

try:
    from fla.models.cache_utils import Cache
except ImportError:  # FLA 0.5
    from fla.models.utils import Cache

device = sys.argv[1]
dtype = torch.bfloat16 if device == "cuda" else torch.float32


class GatedNorm(torch.nn.Module):
    def forward(self, x, gate):
        return torch.nn.functional.rms_norm(x, x.shape[-1:]) * gate.sigmoid()


torch.manual_seed(0)
# FLA's convolution and norm are Triton kernels, which the CPU cannot run.
layer = KimiDeltaAttention(hidden_size=128, head_dim=64, num_heads=2, layer_idx=0, use_short_conv=device == "cuda")
if device == "cpu":
    layer.o_norm = GatedNorm()
layer.to(device, dtype)
x, gradient = torch.randn(2, 2, 98, 128, device=device, dtype=dtype)


def train():
    o = layer.train()(x)[0]
    gradients = torch.autograd.grad(o, list(layer.parameters()), gradient)
    return o.detach(), torch.cat([g.flatten() for g in gradients])


results = {"trained": train()}
with torch.no_grad():
    cache = Cache()
    pieces = [layer.eval()(piece, past_key_values=cache, use_cache=True)[0] for piece in x.split([96, 1, 1], 1)]
results["prefilled"], results["decoded"] = pieces[0], torch.cat(pieces[1:], 1)


def reference_kda(**arguments):
    from tercet.kda import reference

    o, state = reference.chunked_kda(**arguments)
    return o.to(dtype), state


fla.layers.kda.chunk_kda = reference_kda
results["expected"] = train()
torch.save(results, sys.argv[2])
