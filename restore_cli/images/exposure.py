"""Which stored values are a picture's black and white, and which curve lies between them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from restore_cli.images.colour import Transfer, from_linear, to_linear
from restore_cli.images.picture import Picture, white

GRID, BLOCK = 64, 4  # a picture is judged by 64x64 blocks of 4x4 pixels
HDR = ("pq", "hlg")
LARGEST = 1e30  # float32 has room for gains up to this, either way
HEADROOM = 1.1
FEWEST_LEVELS = 31  # with more gain than this, the steps between integers look like edges


@dataclass(frozen=True)
class Exposure:
    """Maps stored values to the sRGB-like 0-1 that networks are trained on, and back."""

    black: float
    white: float
    """Both are stored values; with PQ and HLG, amounts of light."""
    transfer: Transfer = "gamma"
    full_scale: float = 1
    """The stored value of a full PQ or HLG signal."""

    @classmethod
    def as_stored(cls, dtype: DTypeLike) -> Self:
        return cls(0, white(dtype))

    @np.errstate(over="ignore", invalid="ignore")
    def apply(self, stored: np.ndarray) -> np.ndarray:
        """A new float32 array, not clipped."""
        if self.transfer in HDR:
            stored = to_linear(np.divide(stored, self.full_scale, dtype=np.float32), self.transfer)
        exact = np.result_type(stored, np.float32)
        if self.black:
            stored = np.subtract(stored, self.black, dtype=exact)
        level = np.divide(stored, self.white - self.black, dtype=exact).astype("f4", copy=False)
        return level if self.transfer == "gamma" else from_linear(level, "gamma")

    def stored_change(self, shown: np.ndarray, change: np.ndarray) -> np.ndarray:
        """What to add to the stored values so that `shown` moves by `change`."""
        if self.transfer == "gamma":
            return change * np.float32(self.white - self.black)
        return self.undo(shown + change) - self.undo(shown)

    def undo(self, shown: np.ndarray) -> np.ndarray:
        level = shown if self.transfer == "gamma" else to_linear(shown, "gamma")
        value = level * (self.white - self.black) + self.black
        if self.transfer in HDR:
            return from_linear(value, self.transfer) * self.full_scale
        return value


def measure(picture: Picture, hidden: np.ndarray | None, *, hazy: bool = False) -> Exposure:
    """The exposure of the visible pixels. An ordinary picture is taken as it is stored.

    In a `hazy` one, lifted blacks are the damage rather than an offset.
    """
    colour, transfer = picture.colour, picture.transfer
    as_stored = Exposure.as_stored(colour.dtype)
    full, is_encoded = as_stored.white, transfer in (None, "gamma")
    # A picture of 8 bits, however it is stored, is ordinary unless all of it is very dark.
    if is_encoded and full == 255 and hidden is None and colour[::16, ::16].max() > full / 4:
        return as_stored
    if hidden is not None and hidden.all():
        return as_stored
    blocks = _sample(colour, hidden)
    if is_encoded and _is_eight_bit(steps := blocks * (255 / full)):
        top = max(HEADROOM * round(steps.max()), FEWEST_LEVELS) * full / 255
        return Exposure(0, top) if steps.min() < steps.max() <= 255 / 4 else as_stored
    if is_hdr := transfer in HDR:
        blocks = to_linear(blocks / full, transfer)
    levels = Levels(blocks)
    is_integer = colour.dtype.kind != "f" and not is_hdr
    black, top = levels.range(hazy=hazy, least=FEWEST_LEVELS if is_integer else 1 / LARGEST)
    fills_range = levels.fills(full) and black <= 0 and not levels.is_signed
    if levels.is_star_field and not is_hdr:
        # The stars' peaks need room, and a curve would flatten them into the noise.
        transfer, top = "gamma", top + 2 * (levels.bright - levels.low)
    if transfer is None:
        # It takes more to overrule a picture that looks ordinary in every other way.
        is_linear = levels.evidence_of_linear(black) > (2.5 if fills_range else 1)
        transfer = "linear" if is_linear else "gamma"
    if transfer == "gamma" and fills_range:
        return as_stored
    return Exposure(black, top, transfer, full if is_hdr else 1)


class Levels:
    """What the (N, channels, BLOCK, BLOCK) samples of a picture say about its values.

    Fill values, saturated patches, hot pixels and the brightest stars are left out.
    """

    def __init__(self, blocks: np.ndarray) -> None:
        grey = np.sort(blocks.mean(1).reshape(len(blocks), -1))
        ground, patches = np.percentile(grey[:, BLOCK**2 // 2], [50, 99.5])
        self.is_star_field = patches - ground < 0.5 * (np.percentile(grey[:, -3], 99.5) - ground)
        """Whether all that stands out from the ground is points."""
        blocks = blocks.reshape(-1, BLOCK, BLOCK)
        values = np.sort(blocks.reshape(len(blocks), -1))
        lowest, highest = values[:, 0] == values.min(), values[:, -1] == values.max()
        kept = ~(lowest | highest) if highest.mean() < 0.25 else ~lowest
        if kept.sum() >= 32:
            blocks, values = blocks[kept], values[kept]
        self.values, self.medians = values, values[:, BLOCK**2 // 2]
        self.detail = abs(np.diff(np.diff(blocks, axis=1), axis=2)).mean((1, 2))
        self.noise = float(np.median(self.detail)) / 1.6
        self.low, self.high = np.percentile(self.medians, [0.5, 99.5]).tolist()
        darker, brighter = values[:, 2], values[:, -3]  # a block may hold two dead or hot pixels
        reach = 3 * (np.percentile(brighter, 98) - self.low) + 6 * self.noise or math.inf
        self.bright = float(brighter[brighter <= self.low + reach].max(initial=self.low))
        self.dark = float(darker[darker >= self.low - reach / 6].min(initial=self.low))

    @property
    def is_signed(self) -> bool:
        """Whether it goes below zero by more than noise does."""
        return self.low + self.noise < -0.1 * (self.bright - self.low)

    def fills(self, full: float) -> bool:
        return self.bright > 0.51 * full and self.high - self.noise <= 1.15 * full

    def range(self, *, hazy: bool, least: float) -> tuple[float, float]:
        """Black and white, at least `least` apart: a usual range if the values come near one."""
        span = self.bright - self.dark
        half = _usual_white(max(self.bright, -self.dark))
        if self.is_signed and span > (0.8 if hazy else 1.6) * half:
            return -half, half
        if span and (self.is_signed or self.dark > (0.87 if hazy else 0.6) * self.bright):
            margin = (max(HEADROOM * span, 10 * self.noise, least) - span) / 2
            return self.dark - margin, self.bright + margin
        black = min(self.dark * HEADROOM, 0)
        top = half if self.bright > 0.72 * half else HEADROOM * self.bright
        return black, max(top, self.bright, black + least)

    def evidence_of_linear(self, black: float) -> float:
        """Log odds that the values are linear light rather than encoded for a display.

        Linear light looks dark, and its finest detail, the noise, grows with about the root of
        the level. A display's curve evens that out.
        """
        distinct = np.unique(self.values)
        if 32 < len(distinct) <= 256:  # it came from 8 bits, whose even steps a curve would widen
            lower, _, upper = map(np.median, np.array_split(np.diff(distinct), 3))
            return math.inf if upper > 1.25 * lower else -math.inf
        usable = (self.detail > 0) & (self.medians > black)
        if usable.sum() < 64:
            return -math.inf
        level, detail = self.medians[usable] - black, self.detail[usable]
        groups = np.array_split(level.argsort(), 8)
        x = np.log([np.median(level[group]) for group in groups])
        y = np.log([np.percentile(detail[group], 15) for group in groups])
        x, y = x - x.mean(), y - y.mean()
        slope = x @ y / (x @ x + 0.01)
        variance = np.square(y - slope * x).mean() / (x @ x + 0.01)
        darkness = -math.log(np.median(level) / max(self.bright - black, level.min()))
        # A logistic fit to photos in both forms: clean, noisy, blurred, rainy and hazy.
        by_noise = 20 * (np.clip(slope, 0, 0.6) - 0.3) / (1 + variance / 0.003)
        return float(by_noise + 1.6 * min(darkness, 2.5) - 2.3)


def _sample(colour: np.ndarray, hidden: np.ndarray | None) -> np.ndarray:
    """Float64 (N, channels, BLOCK, BLOCK), evenly spread over the visible part."""
    if hidden is not None:
        rows, columns = (np.flatnonzero(~hidden.all(axis)) for axis in (1, 0))
        box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        colour, hidden = colour[box], hidden[box]
    rows, columns = map(_grid, colour.shape[:2])
    grid = rows[:, None, :, None], columns[None, :, None, :]
    blocks = colour[grid].reshape(-1, BLOCK, BLOCK, colour.shape[2])
    if hidden is not None:
        blocks = blocks[~hidden[grid].any((2, 3)).ravel()]
        if len(blocks) < 32:  # only thin lines or specks are visible
            visible = colour[~hidden][:, None, None]
            blocks = np.tile(visible[:: 1 + len(visible) // GRID**2], (1, BLOCK, BLOCK, 1))
    return np.moveaxis(blocks, 3, 1).astype(np.float64).clip(-LARGEST, LARGEST)


def _grid(length: int) -> np.ndarray:
    """The indices of evenly spread blocks, one block a row."""
    count = min(GRID, math.ceil(length / BLOCK))
    starts = np.linspace(0, max(length - BLOCK, 0), count, dtype=int)
    return (starts[:, None] + np.arange(BLOCK)) % length


def _is_eight_bit(steps: np.ndarray) -> bool:
    whole = steps.round().clip(0, 255)
    return bool(np.allclose(steps, whole, rtol=1e-5, atol=0))


def _usual_white(value: float) -> float:
    """The next power of two; from 63 on, the largest integer of that many bits."""
    if value <= 32:
        return 2.0 ** math.ceil(math.log2(value or 1))
    return 2.0 ** math.ceil(math.log2(value + 1)) - 1
