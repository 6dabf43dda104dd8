"""Colour spaces: what a file declares, and the same meaning in the tags of another format."""

import struct
from dataclasses import replace
from typing import Literal

import numpy as np
from PIL.ExifTags import IFD, Interop

from restore_cli.images import exif
from restore_cli.images.metadata import Metadata

Transfer = Literal["gamma", "linear", "pq", "hlg"]
"""`gamma` is any curve for an ordinary display: sRGB, BT.709, a power of 1.8 or 2.2."""

# Code points are those of ITU-T H.273.
TRANSFERS: dict[int, Transfer] = {8: "linear", 16: "pq", 18: "hlg"}
UNSPECIFIED, SRGB = 2, (1, 13)
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}  # the others are shown with sRGB's curve
D65, C = (0.3127, 0.329), (0.31, 0.316)
PRIMARIES = {
    1: (*D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06),
    4: (*C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),
    8: (*C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    22: (*D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
ADOBE_RGB = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
KNEE = 0.8
XYZ_D50_TO_SRGB = np.array(  # for XYZ relative to the white point
    [[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.229, 1.4052]], np.float32
) * np.array([0.96422, 1, 0.82521], np.float32)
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


def is_hdr(metadata: Metadata) -> bool:
    return bool(metadata.cicp and TRANSFERS.get(metadata.cicp[1]) in ("pq", "hlg"))


def with_exif_space(metadata: Metadata) -> Metadata:
    """A camera that is set to Adobe RGB embeds no profile: it says so in the EXIF alone."""
    interop = exif.child(exif.child(metadata.exif, IFD.Exif), IFD.Interop)
    is_adobe = exif.content(interop, Interop.InteropIndex).startswith(b"R03")
    if is_adobe and metadata.stripped() == Metadata():
        return replace(metadata, icc=profile(ADOBE_RGB, 563 / 256))
    return metadata


def untagged(metadata: Metadata) -> Metadata:
    return replace(metadata, icc=None, cicp=None, gamma=None, chromaticities=None)


def as_profile(metadata: Metadata, *, grey: bool) -> Metadata:
    """With the same meaning in an ICC profile alone. Plain sRGB needs none. Not for HDR."""
    if metadata.icc and (not metadata.cicp or UNSPECIFIED in metadata.cicp):
        return replace(untagged(metadata), icc=metadata.icc)
    primaries, gamma = metadata.chromaticities or PRIMARIES[1], metadata.gamma
    if metadata.cicp:
        primaries, gamma = (
            PRIMARIES.get(metadata.cicp[0], PRIMARIES[1]),
            GAMMAS.get(metadata.cicp[1]),
        )
    plain = grey or np.allclose(primaries, PRIMARIES[1], atol=0.002)
    if plain and abs((gamma or 2.2) - 2.2) < 0.03:
        return replace(untagged(metadata), icc=metadata.icc if metadata.cicp == SRGB else None)
    return replace(untagged(metadata), icc=profile(primaries, gamma, grey=grey))


def profile(
    primaries: tuple[float, ...] = PRIMARIES[1], gamma: float | None = None, *, grey: bool = False
) -> bytes:
    """An ICC profile; without `gamma`, it has sRGB's curve."""
    import imagecodecs

    xyy = [
        value for x, y in zip(primaries[::2], primaries[1::2], strict=True) for value in (x, y, 1)
    ]
    curve = np.rint(65535 * to_linear(np.linspace(0, 1, 1024), "gamma")).astype(np.uint16)
    made = imagecodecs.cms_profile(
        "gray" if grey else "rgb",
        whitepoint=xyy[:3],
        primaries=None if grey else xyy[3:],
        gamma=gamma,
        transferfunction=None if gamma else curve,
    )
    # A fixed date, so that the same run gives the same bytes.
    return bytes(made[:24] + struct.pack(">6H", 2000, 1, 1, 0, 0, 0) + made[36:])


def profile_space(icc: bytes) -> str:
    """`rgb`, `gray`, `cmyk`..."""
    return icc[16:20].decode("latin-1").strip().lower()


def is_srgb(icc: bytes) -> bool:
    cube = np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).T * np.uint8(51)
    cube = cube[..., :1] if profile_space(icc) == "gray" else cube
    converted = convert(cube, icc)
    return converted is not None and np.allclose(converted, cube, atol=2)


def convert(colour: np.ndarray, icc: bytes, target: bytes | None = None) -> np.ndarray | None:
    """Grey, RGB or CMYK, from its profile to `target` or sRGB; None if the profile is unusable."""
    import imagecodecs

    space = {1: "gray", 3: "rgb", 4: "cmyk"}[colour.shape[2]]
    grey = space == "gray"
    try:
        converted = imagecodecs.cms_transform(
            np.ascontiguousarray(colour[..., 0] if grey else colour),
            icc,
            target or (profile(grey=True) if grey else imagecodecs.cms_profile("srgb")),
            colorspace=space,
            outcolorspace="gray" if grey else "rgb",
            planar=False,
        )
    except imagecodecs.CmsError:
        return None
    return np.atleast_3d(converted)


def _to_xyz(primaries: tuple[float, ...]) -> np.ndarray:
    x, y = np.array(primaries[::2]), np.array(primaries[1::2])
    xyz = np.stack([x, y, 1 - x - y]) / y
    return xyz[:, 1:] * np.linalg.solve(xyz[:, 1:], xyz[:, 0])


def tone_map(signal: np.ndarray, cicp: tuple[int, int], peak: float) -> np.ndarray:
    """Float PQ or HLG -> sRGB. Light below `KNEE` stays; from there to the signal `peak` it is
    compressed into what is left, with its hue kept."""
    transfer = TRANSFERS[cicp[1]]
    light, top = to_linear(signal, transfer), float(to_linear(np.array(peak), transfer))
    to_xyz = _to_xyz(PRIMARIES.get(cicp[0], PRIMARIES[9])).astype(np.float32)
    grey = light.shape[2] == 1
    if transfer == "hlg":  # the display's own gamma of 1.2
        light, top = light * (light if grey else (light @ to_xyz[1])[..., None]) ** 0.2, top**1.2
    if not grey:
        light = light @ np.linalg.solve(_to_xyz(PRIMARIES[1]), to_xyz).T.astype(np.float32)
    if top > 1:
        brightest = np.maximum(light.max(2, keepdims=True), KNEE)
        over, most = (brightest - KNEE) / (1 - KNEE), (top - KNEE) / (1 - KNEE)
        light *= (KNEE + (1 - KNEE) * over * (1 + over / most**2) / (1 + over)) / brightest
    return from_linear(light.clip(0, 1), "gamma")


def lab_to_srgb(lab: np.ndarray) -> np.ndarray:
    """Float L*, a* and b* under D50 -> float sRGB."""
    roots = (lab[..., :1] + 16) / 116 + lab[..., [1, 0, 2]] * np.array([1 / 500, 0, -1 / 200], "f")
    xyz = np.where(roots > 6 / 29, roots**3, (roots - 4 / 29) * (108 / 841))
    return from_linear((xyz @ XYZ_D50_TO_SRGB.T).clip(0, 1), "gamma")
