"""A program that knows only FLA and transformers. Arguments: a file of inputs, and the file to save results in."""

import inspect
import pickle
import sys
import warnings

import fla.ops
import fla.ops.kda.chunk
import fla.ops.kda.fused_recurrent
import torch
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.kda.naive import naive_recurrent_kda
from transformers.models.kimi_linear import modeling_kimi_linear

x, options = torch.load(sys.argv[1])
results = {"kernels loaded by import": "tercet.kda" in sys.modules}

for function, module in ((chunk_kda, fla.ops.kda.chunk), (fused_recurrent_kda, fla.ops.kda.fused_recurrent)):
    name, original = function.__name__, inspect.unwrap(function)
    assert function is getattr(fla.ops, name) is getattr(module, name) is pickle.loads(pickle.dumps(function))
    assert original.__code__.co_filename == module.__file__
    assert (function.__module__, function.__doc__) == (module.__name__, original.__doc__)
    assert inspect.signature(function) == inspect.signature(original)

with torch.inference_mode():
    results["decode"] = fused_recurrent_kda(*x, **options)
    results["prefill"] = chunk_kda(*x, **options)
    results["transformers prefill"] = modeling_kimi_linear.chunk_kimi_delta_attention(*x, **options, use_cache=True)
    results["transformers decode"] = modeling_kimi_linear.recurrent_kimi_delta_attention(*x, **options)

leaves = [tensor.clone().requires_grad_() for tensor in x]


def loss(*tensors):
    return chunk_kda(*tensors, **options)[0].sum()


results["gradients"] = torch.autograd.grad(loss(*leaves), leaves)
results["compiled gradients"] = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*leaves), leaves)
with torch.no_grad():
    results["compiled directly"] = torch.compile(chunk_kda, backend="aot_eager")(*x, **options)


def without_triton(q, k, v, g, beta, initial_state, **_):
    q, k = (torch.nn.functional.normalize(tensor, dim=-1) for tensor in (q, k))
    return naive_recurrent_kda(q, k, v, g, beta[..., 0], initial_state=initial_state, output_final_state=True)


if not x[0].is_cuda:  # FLA's function then runs up to the launch of its kernel
    fla.ops.kda.fused_recurrent.fused_recurrent_kda_fwd = without_triton

# FLA's decode kernel takes a beta for each value channel, which ours does not.
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        results["fallback"] = fused_recurrent_kda(*x[:4], x[4][..., None].expand_as(x[2]), **options)
results["warnings"] = [str(warning.message) for warning in caught if "Tercet" in str(warning.message)]

torch.save(results, sys.argv[2])
