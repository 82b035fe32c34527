"""Where the model runs, and in which precision."""

import math
import os
import sys

import torch

from tercet import machine
from tercet.model import Config, LanguageModel
from tercet.train.ranks import Ranks, expert_parameters

_MOST_USEFUL_THREADS = 8  # the model's tensors are too small to share among more


def place(choice: str) -> torch.device:
    """Picks the device for `--device`, and sets PyTorch's threads."""
    device, obstacle = machine.choose_device(choice)
    if obstacle:
        print(f"tercet: using the CPU: {obstacle}", file=sys.stderr)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(machine.usable_threads(), _MOST_USEFUL_THREADS))
    return device


def uses_bfloat16(device: torch.device, choice: str = "auto") -> bool:
    if device.type == "cuda" and choice == "fp32":
        raise ValueError("the GPU's kernels do not take --precision fp32; use bf16, or --device cpu")
    return device.type == "cuda" or choice == "bf16"


def precision(device: torch.device, choice: str = "auto") -> torch.autocast:
    """bfloat16 over float32 weights on a GPU, and on the CPU if it is chosen."""
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(device, choice))


def parameters_on_a_rank(config: Config, ranks: Ranks) -> int:
    with torch.device("meta"):
        model = LanguageModel(config)
    spread = sum(parameter.numel() for parameter in expert_parameters(model).values())
    return sum(parameter.numel() for parameter in model.parameters()) - spread + math.ceil(spread / ranks.expert_ranks)


def check_fits(parameters: int, device: torch.device) -> None:
    """Refuses a model whose weights, gradients and two moments alone are more than the device's memory."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (needed := 16 * parameters) > memory:
        raise ValueError(
            f"training {parameters:,} parameters on a rank takes {needed / 2**30:,.0f} GiB, and this device has "
            f"{memory / 2**30:,.0f}; choose a smaller model, or share its experts among more ranks"
        )
