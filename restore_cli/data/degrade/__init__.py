"""Seeded synthetic damage. Each task's module offers `damage(clean, rng) -> (damaged, target)`."""

from collections.abc import Callable
from typing import NamedTuple

from numpy.random import Generator

from restore_cli.data.degrade import blur, haze, noise, rain
from restore_cli.data.degrade.common import Pixels


class Synthesis(NamedTuple):
    damage: Callable[[Pixels, Generator], tuple[Pixels, Pixels]]
    margin: int = 0
    """How much `damage` takes off each side."""
    upright: bool = False
    """Whether the damage knows up from down, so that pictures may only be mirrored."""
    whole_scene: bool = False
    """Whether a sample is most of a picture, reduced, instead of a small crop."""


SYNTHESES = {
    "denoise": Synthesis(noise.damage),
    "deblur": Synthesis(blur.damage, margin=blur.MARGIN),
    "derain": Synthesis(rain.damage, upright=True),
    "dehaze": Synthesis(haze.damage, upright=True, whole_scene=True),
}
