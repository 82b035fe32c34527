"""Where the model runs, and in which precision."""

import os
import sys

import torch

from tercet import machine

_MOST_USEFUL_THREADS = 8  # the model's tensors are too small to share among more


def place(choice: str) -> torch.device:
    """Picks the device for `--device`, and sets PyTorch's threads."""
    device, obstacle = machine.choose_device(choice)
    if obstacle:
        print(f"tercet: using the CPU: {obstacle}", file=sys.stderr)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(machine.usable_threads(), _MOST_USEFUL_THREADS))
    return device


def precision(device: torch.device) -> torch.autocast:
    """bfloat16 on a GPU, over float32 weights; float32 on the CPU."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
