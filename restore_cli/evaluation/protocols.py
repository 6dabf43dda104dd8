"""How each line of papers measures PSNR and SSIM."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from restore_cli.errors import UsageError, suggest

Channel = Literal["rgb", "y"]
Ssim = Literal["gaussian", "uniform", "matlab"]
Padding = Literal["reflect", "square"]


@dataclass(frozen=True)
class Protocol:
    name: str
    channel: Channel = "rgb"
    border: int = 0
    rounded: bool = True
    """Whether the result is rounded to 8 bits before it is scored."""
    ssim: Ssim = "gaussian"
    padding: Padding = "reflect"
    sigma: float | None = None
    seed: int = 0

    def __str__(self) -> str:
        parts = [
            f"{self.channel.upper()} {'in 8 bits' if self.rounded else 'unrounded'}",
            f"border {self.border}",
            f"{self.ssim} SSIM",
            f"{self.padding} padding",
        ]
        if self.sigma is not None:
            parts.append(f"sigma {self.sigma:g} with seed {self.seed}")
        return f"{self.name} ({', '.join(parts)})"


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("rgb"),
        Protocol("sidd", rounded=False, ssim="matlab"),
        Protocol("gopro", ssim="matlab"),
        Protocol("uformer-gopro", rounded=False, ssim="uniform", padding="square"),
        Protocol("dpdd", rounded=False, ssim="uniform"),
        Protocol("rain", channel="y"),
        Protocol("sots", rounded=False),
    )
}
DEFAULTS = {"denoise": "rgb", "deblur": "gopro", "derain": "rain", "dehaze": "sots"}


def choose(task: str, name: str | None = None, **overrides: Any) -> Protocol:
    """A protocol by name, or the task's, with every override that is not None."""
    name = name or DEFAULTS[task]
    if name not in PROTOCOLS:
        raise UsageError(f"There is no protocol '{name}'. {suggest(name, PROTOCOLS)}")
    return replace(PROTOCOLS[name], **{k: v for k, v in overrides.items() if v is not None})
