"""Whether a set of weights may run in 16 bits on a device. Measured once, then remembered."""

import contextlib
import hashlib
import json
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from restore_cli import __version__, settings
from restore_cli.system import atomic

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
REQUIRED_DB = 50.0
PROBE_SIDE = 128


def probes(channels: int) -> Tensor:
    """Shading and hard edges, in three versions: clean, noisy, and dark with a little noise."""
    generator = torch.Generator().manual_seed(0)

    def field(side: int, mode: str) -> Tensor:
        coarse = torch.rand(1, 3, side, side, generator=generator)
        return F.interpolate((coarse + coarse[:, :1]) / 2, PROBE_SIDE, mode=mode)

    scene = 0.5 * field(3, "bicubic") + 0.4 * field(7, "nearest") + 0.1 * field(40, "bilinear")
    noise = torch.randn(scene.shape, generator=generator)
    pictures = torch.cat([scene, scene + 0.1 * noise, 0.2 * scene + 0.02 * noise]).clamp(0, 1)
    return pictures.repeat(1, 2, 1, 1)[:, :channels]


def agreement(exact: Tensor, rough: Tensor) -> float:
    """The lowest PSNR between the two over a batch; 0 if `rough` is not finite."""
    error = (exact - rough).square().mean((1, 2, 3)).max()
    return float(-10 * error.clamp_min(1e-20).log10()) if rough.isfinite().all() else 0.0


def is_close_enough(identity: str, measure: Callable[[], float]) -> bool:
    """`identity` names the weights, the device and the precision."""
    key = hashlib.sha256(f"{identity} {torch.__version__} {__version__}".encode()).hexdigest()
    path = settings.cache_folder() / "precision" / f"{key[:32]}.json"
    try:
        decibels = float(json.loads(path.read_bytes())["decibels"])
    except (OSError, ValueError, KeyError):
        decibels = measure()
        with contextlib.suppress(OSError):  # without a cache it is measured on each run
            atomic.write_text(path, json.dumps({"of": identity, "decibels": decibels}))
    return decibels >= REQUIRED_DB
