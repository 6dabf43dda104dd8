"""Which stored values are a picture's black and white, and which curve lies between them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from restore_cli.images.colour import Transfer, from_linear, to_linear
from restore_cli.images.picture import Picture, white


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

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """A new float32 array, not clipped."""
        if self.transfer in ("pq", "hlg"):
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
        return self._undo(shown + change) - self._undo(shown)

    def _undo(self, shown: np.ndarray) -> np.ndarray:
        light = to_linear(shown, "gamma") * np.float32(self.white - self.black) + self.black
        return from_linear(light, self.transfer) * np.float32(self.full_scale)


def measure(picture: Picture, hidden: np.ndarray | None) -> Exposure:
    return Exposure.as_stored(picture.pixels.dtype)
