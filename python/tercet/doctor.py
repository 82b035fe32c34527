"""`tercet doctor`: which path each part takes on this machine, and why."""

import importlib.metadata
import os
import platform
import shutil

import torch

from _tercet_fla_hook import is_installed, turned_off_by
from tercet import __version__, drop_in, ep, machine, native
from tercet.ep._native import resolve_device
from tercet.ep._reference import dense_experts, relative_error
from tercet.kda import _native, chunk_kda, reference


def run() -> int:
    """Returns 1 if a kernel that should work here does not."""
    _line("Tercet", f"{__version__}, Python {platform.python_version()}, PyTorch {torch.__version__}")
    try:
        _line("Library", f"{_native.LIBRARY_PATH}, {'with' if _native.has_cuda() else 'without'} CUDA kernels")
    except (ImportError, RuntimeError, OSError) as error:
        _line("Library", f"FAILED to load: {error}")
        return 1
    torch.set_num_threads(machine.usable_threads())
    healthy = _try_kernel("KDA on the CPU", torch.device("cpu"), torch.float32, limit=1e-4)
    for index in range(max(1, torch.cuda.device_count())):
        label = f"KDA on GPU {index}" if torch.cuda.device_count() else "KDA on a GPU"
        if obstacle := machine.why_no_gpu(index):
            _line(label, f"no: {obstacle}")
        else:
            healthy &= _try_kernel(label, torch.device("cuda", index), torch.bfloat16, limit=1e-2)
    obstacle = machine.why_no_gpu()
    _line("train, generate", f"on the CPU in float32: {obstacle}" if obstacle else "on GPU 0 in bfloat16")
    _line("FLA drop-in", _drop_in_path(obstacle))
    for device in [torch.device("cpu"), *map(torch.device, range(torch.cuda.device_count()))]:
        healthy &= _try_experts(device)
    _line("Sandboxes", _sandbox_path())
    _line("Firecracker", _firecracker_path())
    _line("Agents", _agent_path())
    return 0 if healthy else 1


def _line(label: str, text: str) -> None:
    print(f"{label:<17}{text}", flush=True)


def _try_kernel(label: str, device: torch.device, dtype: torch.dtype, limit: float) -> bool:
    generator = torch.Generator().manual_seed(0)
    q, k, v, g = torch.randn(4, 1, 100, 2, 64, generator=generator).to(device, dtype)
    inputs = (q, k, v, -g.abs() / 8, torch.rand(1, 100, 2, generator=generator).to(device, dtype))
    expected = reference.recurrent_kda(*inputs, use_qk_l2norm_in_kernel=True)[0]
    try:
        error = float((chunk_kda(*inputs, use_qk_l2norm_in_kernel=True)[0] - expected).norm() / expected.norm())
    except (RuntimeError, ValueError) as failure:
        _line(label, f"FAILED: {failure}")
        return False
    verdict = "yes" if error <= limit else "FAILED"
    _line(label, f"{verdict}: {machine.device_name(device)}; a trial call is within {error:.0e} of float64")
    return error <= limit


def _try_experts(device: torch.device) -> bool:
    on_gpu = device.type == "cuda"
    label = f"Experts on GPU {device.index}" if on_gpu else "Experts on CPU"
    try:
        resolve_device(device)
    except ValueError as obstacle:
        _line(label, f"no: {obstacle}")
        return True
    dtype, limit = (torch.bfloat16, 1e-2) if on_gpu else (torch.float32, 1e-5)
    try:
        with torch.no_grad():
            layer = ep.MoE(64, 32, 4, 2, num_ep_ranks=1, device=device, dtype=dtype)
            x = torch.randn(100, 64, device=device, dtype=dtype)
            error = relative_error(layer(x), dense_experts(x, *layer.route(x), layer.gate_up, layer.down, x).output)
    except (ImportError, RuntimeError, ValueError) as failure:
        _line(label, f"FAILED: {failure}")
        return False
    try:
        ep.buffer.create_nvl_dist_tensor(
            [ep.buffer.get_vmm_granularity(device=device)], torch.uint8, 0, 1, device=device
        )
        path = f"ranks on this machine use {'peer memory, between GPUs that allow it' if on_gpu else 'shared memory'}"
    except RuntimeError as failure:
        path = f"ranks use torch.distributed: {failure}"
    _line(label, f"{'yes' if error <= limit else 'FAILED'}: a trial layer is within {error:.0e} of float64; {path}")
    return error <= limit


def _agent_path() -> str:
    try:
        return f"{native.program('tercet-agent')}. `tercet agent status` describes a deployment"
    except FileNotFoundError as error:
        return f"no: {error}"


def _sandbox_path() -> str:
    try:
        program = native.program("tercet-sandbox")
    except FileNotFoundError as error:
        return f"no: {error}"
    if not shutil.which("qemu-system-x86_64"):
        return "no: QEMU is not installed. On Debian or Ubuntu: sudo apt-get install qemu-system-x86"
    accelerator = (
        "KVM if a trial boot works, else emulation"
        if os.access("/dev/kvm", os.R_OK | os.W_OK)
        else "emulation, as /dev/kvm cannot be opened"
    )
    network = "namespaces if they can be made" if os.geteuid() == 0 else "user-mode networking, without root"
    return f"{program}: {accelerator}; {network}. `tercet sandbox serve` prints what it took"


def _firecracker_path() -> str:
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    programs = {name: shutil.which(name, path=search) for name in ("firecracker", "jailer")}
    obstacles = [f"{name} is not in PATH" for name, found in programs.items() if not found]
    obstacles += [f"{path} cannot be opened" for path in ("/dev/kvm", "/dev/fuse") if not os.access(path, os.W_OK)]
    obstacles += ["the jailer needs root"] if os.geteuid() != 0 else []
    if obstacles:
        return f"unverified, and not usable here: {'; '.join(obstacles)}"
    return f"unverified, so opt-in: `--hypervisor auto` takes {programs['firecracker']} if a trial boot works"


def _drop_in_path(gpu_obstacle: str | None) -> str:
    if setting := turned_off_by():
        return f"off: {setting}"
    if not is_installed():
        return "off: Python did not run tercet_fla.pth, which `pip install` puts in site-packages"
    try:
        version = importlib.metadata.version("fla-core")
    except importlib.metadata.PackageNotFoundError:
        return "ready, but fla-core is not installed"
    if not drop_in.supports(version):
        return f"off: fla-core {version} is installed, and the drop-in supports {' and '.join(drop_in.FLA_SERIES)}"
    if gpu_obstacle:
        return f"on for fla-core {version}, for CPU tensors only: {gpu_obstacle}"
    return f"on for fla-core {version}"
