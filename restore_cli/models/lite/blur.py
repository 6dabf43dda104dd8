"""The built-in deblurrer. Each window's spectrum tells how it was blurred, a filter undoes that,
and `lite` cleans up after the filter."""

import math
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from restore_cli.models.base import Network, pad_to_multiple
from restore_cli.models.layers.rows import RowByRow
from restore_cli.models.lite.unet import Lite

WINDOW, HOP = 128, 64
MARGIN = 48  # of context around a window while it is filtered
ANGLES = 48
TAPS = 64
LINES, SHARPENERS = 34, 6  # the filters on offer at each angle
LAGS, BANDS = 60, 40


def _rays(count: int, radii: Tensor) -> Tensor:
    """(count, radii, 2): x and y of points on rays that fan over half a turn."""
    angles = torch.arange(count, device=radii.device) * (math.pi / count)
    return torch.stack([angles.cos(), angles.sin()], -1)[:, None] * radii[:, None]


def _along_rays(planes: Tensor, count: int, radii: Tensor) -> Tensor:
    """(N, WINDOW, WINDOW) with the origin in the corner -> (N, ANGLES, values)."""
    grid = (2 * _rays(count, radii)[None] + 1) / WINDOW
    values = F.grid_sample(torch.fft.fftshift(planes, (1, 2))[None], grid, align_corners=False)
    return values.reshape(len(planes), ANGLES, -1)


def evidence(grey: Tensor) -> Tensor:
    """(N, WINDOW, WINDOW) -> (N, ANGLES, features): the log spectrum along each direction, and
    the cepstrum, in which a straight blur leaves a dip at its own length."""
    line = torch.arange(WINDOW, device=grey.device)
    taper = (math.pi * (line + 0.5) / WINDOW).sin()
    frequency = torch.fft.fftfreq(WINDOW, device=grey.device).square()
    squared = frequency[:, None] + frequency
    spectrum = torch.fft.fft2((grey - grey.mean((1, 2), keepdim=True)) * taper[:, None] * taper)
    level = ((spectrum.real.square() + spectrum.imag.square()) * squared + 1e-5).log()
    centred = level - level.mean((1, 2), keepdim=True)
    half = WINDOW // 2 + 1
    sharp, soft = (
        torch.fft.irfft2(x[..., :half]) for x in (centred, centred * (-squared / 0.03).exp())
    )
    lags = line[:LAGS].float()
    bands = torch.linspace(1, 62**0.7, BANDS, device=grey.device) ** (1 / 0.7)
    parts = [
        (50 * _along_rays(sharp, 2 * ANGLES, lags)).asinh(),
        (150 * _along_rays(soft, ANGLES, lags)).asinh(),
        _along_rays(level, 4 * ANGLES, bands).unflatten(2, (4, -1)).mean(2) / 3 + 1.5,
    ]
    return torch.cat(parts, 2)


def first_filters() -> Tensor:
    """(LINES + SHARPENERS, TAPS): one side of Wiener filters for lines 2.5 to 58 pixels long,
    then mild sharpeners. Training starts from these."""
    frequency = torch.fft.rfftfreq(512)
    lengths = torch.linspace(2.5**0.4, 58**0.4, LINES)[:, None] ** 2.5
    response = (frequency * lengths).sinc()
    wiener = response / (response.square() + 0.02 + 0.5 * frequency.square() * lengths.sqrt() / 2)
    lines = 2 * torch.fft.irfft(wiener / wiener[:, :1])[:, :TAPS]
    sharpeners = -0.3 * torch.eye(SHARPENERS, TAPS)
    return torch.cat([lines * torch.hann_window(2 * TAPS)[TAPS:].sqrt(), sharpeners])


class AngleBlock(nn.Module):
    """Treats all directions alike: each sees those near it, the one across it, and all."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first, self.second = nn.Linear(7 * width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        own = self.norm(x)
        others = [own.roll(shift, 1) for shift in (-3, -1, 1, 3, ANGLES // 2)]
        context = torch.cat([own, *others, own.mean(1, keepdim=True).expand_as(own)], 2)
        return x + self.second(F.gelu(self.first(context)))


class LiteBlur(Network):
    has_draft = True
    overlap = 96
    tile = 1024
    bytes_per_pixel = 600

    def __init__(self, width: int = 96, **config: Any) -> None:
        super().__init__()
        features, choices = 3 * LAGS + BANDS, LINES + SHARPENERS
        self.reader = nn.Sequential(
            nn.Linear(features, width),
            *(AngleBlock(width) for _ in range(3)),
            nn.Linear(width, choices),
        )
        with torch.device("cpu"):
            self.filters = nn.Parameter(first_filters())
        self.by_row = RowByRow()
        self.body = Lite(**config, inputs=6)

    def draft(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        return image + self._change(self.prepare(image))[..., :height, :width]

    def residual(self, x: Tensor) -> Tensor:
        change = self._change(x)
        both = torch.cat([x + change.to(x.dtype), 0.5 + 2 * change.to(x.dtype)], 1)
        return change + self.body.residual(both.contiguous(memory_format=torch.channels_last))

    def _change(self, x: Tensor) -> Tensor:
        """What filtering adds to `x`, in float32. Windows overlap by half and are feathered."""
        height, width = x.shape[-2:]
        whole = pad_to_multiple(x, HOP if min(height, width) > HOP else WINDOW)
        side, inner = WINDOW + 2 * MARGIN, slice(MARGIN, -MARGIN)
        padded = F.pad(whole.float().contiguous(), (MARGIN,) * 4, mode="replicate")
        windows = padded.unfold(2, side, HOP).unfold(3, side, HOP)
        rows, columns = windows.shape[2:4]

        def read(row: int) -> Tensor:
            grey = windows[:, :, row, :, inner, inner].mean(1).flatten(0, 1)
            return self.reader(evidence(grey).to(x.dtype)).float().view(len(x), columns, -1)

        votes = _shared(torch.stack(self.by_row(read, rows), 1))
        chances = votes.softmax(-1).unflatten(-1, (ANGLES, -1))
        taps = (chances @ self.filters.float()).float()  # also under autocast

        def filtered(row: int) -> Tensor:
            gain = _response(taps[:, row].flatten(0, 1), side).unflatten(0, (len(x), 1, columns))
            change = torch.fft.irfft2(torch.fft.rfft2(windows[:, :, row]) * gain)
            return _feathered(change[..., inner, inner])

        strips = torch.stack(self.by_row(filtered, rows), 2)
        return _feathered(strips.mT).mT[..., :height, :width]


def _shared(votes: Tensor) -> Tensor:
    """(B, rows, columns, choices). Blur changes slowly, so a window's neighbours vote too."""
    for axis in (1, 2):
        if (count := votes.shape[axis]) > 1:
            index = torch.arange(count, device=votes.device)
            beside = sum(votes.index_select(axis, (index + n).clamp(0, count - 1)) for n in (-1, 1))
            votes = (votes + beside) / 3
    return votes


def _response(taps: Tensor, side: int) -> Tensor:
    """(N, ANGLES, TAPS) laid along their rays, both ways -> the spectrum of that filter, less its
    value at zero, so that flat colour stays as it is."""
    points = _rays(ANGLES, torch.arange(TAPS, device=taps.device).float()).flatten(0, 1)
    corners = points.floor() + points.new_tensor([[0, 0], [0, 1], [1, 0], [1, 1]])[:, None]
    shares = (1 - (corners - points).abs()).prod(-1)
    x, y = (corners.long() % side).flatten(0, 1).T
    spread = (taps.flatten(1)[:, None] * shares).flatten(1)
    kernels = taps.new_zeros(len(taps), side * side).index_add(1, y * side + x, spread)
    response = torch.fft.rfft2(kernels.view(-1, side, side)).real
    return response - response[:, :1, :1]


def _feathered(windows: Tensor) -> Tensor:
    """(..., count, H, WINDOW) -> (..., H, (count + 1) * HOP), each fading into the next."""
    first, second = windows.chunk(2, -1)
    ramp = (torch.arange(HOP, device=windows.device) + 0.5) * (math.pi / WINDOW)
    between = second[..., :-1, :, :].lerp(first[..., 1:, :, :], ramp.sin().square())
    halves = torch.cat([first[..., :1, :, :], between, second[..., -1:, :, :]], -3)
    return rearrange(halves, "... n h w -> ... h (n w)")


build = LiteBlur
