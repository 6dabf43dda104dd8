"""Colour spaces: what a file declares, and the same meaning in the tags of another format."""

import struct
from typing import Literal

import numpy as np

from restore_cli.images.metadata import Metadata

Transfer = Literal["gamma", "linear", "pq", "hlg"]
"""`gamma` is any curve for an ordinary display: sRGB, BT.709, a power of 1.8 or 2.2."""

# Code points are those of ITU-T H.273.
TRANSFERS: dict[int, Transfer] = {8: "linear", 16: "pq", 18: "hlg"}
UNSPECIFIED = 2
PQ_M1, PQ_M2, PQ_C1, PQ_C2, PQ_C3 = 1305 / 8192, 2523 / 32, 107 / 128, 2413 / 128, 299 / 16
HLG_A, HLG_B, HLG_C = 0.17883277, 0.28466892, 0.55991073
PQ_WHITE, HLG_WHITE = 203 / 10_000, 0.26496256  # diffuse white, as in ITU-R BT.2408


def to_linear(signal: np.ndarray, transfer: Transfer) -> np.ndarray:
    """Float signal in 0-1 -> light, with diffuse white at 1. `gamma` is taken as sRGB."""
    if transfer == "linear":
        return signal
    signal = np.maximum(signal, 0)
    if transfer == "pq":
        power = np.minimum(signal, 1) ** (1 / PQ_M2)
        return (np.maximum(power - PQ_C1, 0) / (PQ_C2 - PQ_C3 * power)) ** (1 / PQ_M1) / PQ_WHITE
    if transfer == "hlg":
        upper = (np.exp((signal - HLG_C) / HLG_A) + HLG_B) / 12
        return np.where(signal <= 0.5, signal**2 / 3, upper) / HLG_WHITE
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def from_linear(light: np.ndarray, transfer: Transfer) -> np.ndarray:
    """The inverse of `to_linear`."""
    if transfer == "linear":
        return light
    light = np.maximum(light, 0)
    if transfer == "pq":
        power = (light * PQ_WHITE) ** PQ_M1
        return ((PQ_C1 + PQ_C2 * power) / (1 + PQ_C3 * power)) ** PQ_M2
    if transfer == "hlg":
        scene = light * HLG_WHITE
        upper = HLG_A * np.log(np.maximum(12 * scene - HLG_B, 1e-6)) + HLG_C
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def declared_transfer(metadata: Metadata) -> Transfer | None:
    """In PNG's order of precedence: code points, then the profile, then the gamma."""
    if metadata.cicp and metadata.cicp[1] != UNSPECIFIED:
        return TRANSFERS.get(metadata.cicp[1], "gamma")
    if metadata.icc:
        return _profile_transfer(metadata.icc)
    if metadata.gamma:
        return "linear" if abs(metadata.gamma - 1) < 0.1 else "gamma"
    return None


def _profile_transfer(icc: bytes) -> Transfer | None:
    """Littlecms does not give a profile's curves out, so they are looked up in its tag table."""
    try:
        table = icc[132 : 132 + 12 * int.from_bytes(icc[128:132])]
        tags = {name: icc[at : at + size] for name, at, size in struct.iter_unpack(">4sII", table)}
        if b"cicp" in tags:
            return TRANSFERS.get(tags[b"cicp"][9], "gamma")
        curve = tags.get(b"gTRC") or tags[b"kTRC"]
        if curve.startswith(b"para"):
            middle = 0.5 ** (int.from_bytes(curve[12:16]) / 65536)
        elif len(points := np.frombuffer(curve, ">u2", int.from_bytes(curve[8:12]), 12)) < 2:
            middle = 0.5 ** (points[0] / 256 if len(points) else 1)
        else:
            middle = np.interp(0.5, np.linspace(0, 1, len(points)), points / 65535)
    except (KeyError, IndexError, ValueError, struct.error):
        return None
    return "linear" if abs(middle - 0.5) < 0.035 else "gamma"
