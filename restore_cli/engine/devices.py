"""Which devices there are, and what each can do."""

import platform
import re

import torch

from restore_cli.errors import UsageError
from restore_cli.events import Listener
from restore_cli.system import machine

OUT_OF_MEMORY = (
    "out of memory|can't allocate|not enough memory|bad_alloc"
    "|invalid buffer size|_alloc(ation)?_failed"
)


def available() -> list[str]:
    """The best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpus = gpus if gpus and torch.cuda.is_available() else []
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def choose_device(name: str = "auto", listener: Listener | None = None) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    if not re.fullmatch(r"auto|mps|cuda(:\d+)?", name):
        raise UsageError(f"There is no device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    here = available()
    usable = [device for device in here if not _is_too_old(device)]
    wanted = {"auto": usable[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in here:
        raise UsageError(f"The device '{name}' is not available; torch finds {', '.join(here)}.")
    if wanted not in usable:
        raise UsageError(f"This build of torch has no kernels for a GPU as old as {wanted}.")
    if name == "auto" and wanted != here[0] and listener:
        listener.note(
            f"Using {wanted}: this build of torch has no kernels for a GPU as old as {here[0]}."
        )
    return torch.device(wanted)


def _is_too_old(name: str) -> bool:
    """Torch calls a card available even if it was built for newer ones only."""
    if not name.startswith("cuda"):
        return False
    built = re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    major, minor = torch.cuda.get_device_capability(name)
    return 10 * major + minor < min(map(int, built), default=0)


def choose_devices(names: str, listener: Listener | None = None) -> list[torch.device]:
    """Each device of a list with commas, once."""
    return list(dict.fromkeys(choose_device(name.strip(), listener) for name in names.split(",")))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    kind = torch.backends.cpu.get_cpu_capability() if device.type == "cpu" else "GPU"
    return f"{processor} ({kind})"


def native_precisions(device: torch.device) -> list[str]:
    """The 16-bit types that the hardware computes in, the more exact first."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return ["fp16", "bf16"] if major >= 8 else ["fp16"] if major == 7 else []
    if device.type == "mps":
        return ["fp16"]
    features = torch.cpu.get_capabilities()
    has_it = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    usable = has_it and torch.backends.mkldnn.is_available()
    return ["bf16"] if usable and torch.ops.mkldnn._is_mkldnn_bf16_supported() else []


def kernel_precisions() -> list[str]:
    """The 16-bit types that the CPU kernels have instructions for."""
    return ["bf16"] if torch.cpu.get_capabilities().get("avx512_bf16") else []


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        ours = min(free + torch.cuda.memory_reserved(device), allowed)
        return ours - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        room = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(room, machine.free_memory())
    return machine.free_memory()


def limit_memory(device: torch.device, limit: int | None, network: torch.nn.Module) -> int | None:
    """Hold a GPU's allocator to `limit` bytes; return how many of them are still to be had."""
    if not limit:
        return None
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
        used = torch.cuda.memory_allocated(device)
    elif device.type == "mps":
        used = torch.mps.current_allocated_memory()
    else:  # weights that are mapped from their file are not resident yet
        used = machine.used_memory() + sum(p.nbytes for p in network.parameters())
    if used >= limit:
        raise UsageError(
            f"The memory limit of {limit / 1e6:.0f} MB is too low: "
            f"{used / 1e6:.0f} MB are taken before the first picture."
        )
    return limit - used


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception type for it; the others say it in words."""
    words = re.search(OUT_OF_MEMORY, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and words is not None
    )
