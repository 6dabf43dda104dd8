"""The header of a JPEG XL codestream (ISO/IEC 18181-1, annex D), which no binding gives out."""

from typing import Any

from restore_cli.images import colour
from restore_cli.images.metadata import Metadata

Choices = tuple[tuple[int, int], ...]
"""Four pairs of an offset and a number of further bits; two bits pick one."""

SIDE: Choices = ((1, 9), (1, 13), (1, 18), (1, 30))
ENUM: Choices = ((0, 0), (1, 0), (2, 4), (18, 6))
COORDINATE: Choices = ((0, 19), (1 << 19, 19), (1 << 20, 20), (1 << 21, 21))
RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))
ALPHA, SPOT_COLOUR, BLACK, CFA = 0, 2, 4, 5
GREY, XYB, CUSTOM, P3 = 1, 2, 2, 11
WHITES = {1: colour.D65, 10: (1 / 3, 1 / 3), 11: (0.314, 0.351)}


class Header:
    def __init__(self, codestream: bytes) -> None:
        self._data, self.at = codestream, 16
        self.size = self._size()
        self.bits, self.animated, self.xyb, self.premultiplied = 8, False, True, False
        self.channels: list[int] = []
        """The kinds of the extra channels."""
        self.grey, self.has_profile, self.colour = False, False, Metadata()
        if self._take():
            return
        if self._take():
            self._take(3)
            if self._take():
                self._size()
            if self._take():
                self._size(preview=True)
            if self._take():
                self.animated = True
                return
        self.bits = self._depth()
        self._take()
        self.channels = [
            self._channel() for _ in range(self._pick((0, 0), (1, 0), (2, 4), (1, 12)))
        ]
        self.xyb, self.colour_start = bool(self._take()), self.at
        if not self._take():
            self._colour()
        self.colour_end = self.at

    def _take(self, count: int = 1) -> int:
        start, self.at = self.at, self.at + count
        if self.at > 8 * len(self._data):
            raise EOFError("truncated")
        bits = int.from_bytes(self._data[start // 8 : self.at // 8 + 1], "little")
        return bits >> start % 8 & (1 << count) - 1

    def _pick(self, *choices: tuple[int, int]) -> int:
        offset, count = choices[self._take(2)]
        return offset + self._take(count)

    def _size(self, *, preview: bool = False) -> tuple[int, int]:
        eighths = self._take()

        def side() -> int:
            if not preview:
                return 8 * (1 + self._take(5)) if eighths else self._pick(*SIDE)
            if eighths:
                return 8 * self._pick((16, 0), (32, 0), (1, 5), (33, 9))
            return self._pick((1, 6), (65, 8), (321, 10), (1345, 12))

        height, ratio = side(), self._take(3)
        return height * RATIOS[ratio - 1][0] // RATIOS[ratio - 1][1] if ratio else side(), height

    def _depth(self) -> int:
        if not self._take():
            return self._pick((8, 0), (10, 0), (12, 0), (1, 6))
        bits, _exponent = self._pick((32, 0), (16, 0), (24, 0), (1, 6)), self._take(4)
        return bits

    def _channel(self) -> int:
        if self._take():
            return ALPHA
        kind = self._pick(*ENUM)
        self._depth()
        self._pick((0, 0), (3, 0), (4, 0), (1, 3))
        self._take(8 * self._pick((0, 0), (0, 4), (16, 5), (48, 10)))  # its name
        if kind == ALPHA:
            self.premultiplied |= bool(self._take())
        elif kind == SPOT_COLOUR:
            self._take(64)
        elif kind == CFA:
            self._pick((1, 0), (0, 2), (3, 4), (19, 8))
        return kind

    def _points(self, count: int) -> tuple[float, ...]:
        packed = [self._pick(*COORDINATE) for _ in range(2 * count)]
        return tuple((-(value + 1) if value % 2 else value) / 2e6 for value in packed)

    def _colour(self) -> None:
        self.has_profile, space = bool(self._take()), self._pick(*ENUM)
        self.grey = space == GREY
        if self.has_profile or space == XYB:
            return
        white = self._points(1) if (code := self._pick(*ENUM)) == CUSTOM else WHITES[code]
        code = 1 if space == GREY else self._pick(*ENUM)
        points = (*white, *(self._points(3) if code == CUSTOM else colour.PRIMARIES[code][2:]))
        gamma = 1e7 / self._take(24) if self._take() else None
        transfer = None if gamma else self._pick(*ENUM)
        self._pick(*ENUM)  # the rendering intent
        known = next((code for code, these in colour.PRIMARIES.items() if these == points), None)
        if transfer and (known or colour.TRANSFERS.get(transfer) in ("pq", "hlg")):
            self.colour = Metadata(cicp=(known or 9, transfer))
        else:
            gamma = gamma or colour.GAMMAS.get(transfer or 0)
            self.colour = Metadata(gamma=gamma, chromaticities=points)


def relabelled(codestream: bytes, cicp: tuple[int, int]) -> bytes:
    """A lossless codestream with no optional fields, with another colour space for its samples."""
    header, value, length = Header(codestream), 0, 0

    def put(bits: int, count: int) -> None:
        nonlocal value, length
        value, length = value | (bits & (1 << count) - 1) << length, length + count

    def put_choice(number: int, choices: Choices = ENUM) -> None:
        index = next(i for i, (low, bits) in enumerate(choices) if 0 <= number - low < 1 << bits)
        put(index, 2)
        put(number - choices[index][0], choices[index][1])

    old, points = int.from_bytes(codestream[:64], "little"), colour.PRIMARIES.get(cicp[0])
    points = points or colour.PRIMARIES[1]
    put(old, header.colour_start)
    put(0, 2)  # neither the default nor a profile
    put_choice(GREY if header.grey else 0)
    whites = {point: code for code, point in WHITES.items()}
    primaries = {colour.PRIMARIES[code][2:]: code for code in (1, 9, P3)}
    parts: list[tuple[Any, dict[Any, int]]] = [(points[:2], whites), (points[2:], primaries)]
    for part, codes in parts[: 1 if header.grey else 2]:
        put_choice(codes.get(part, CUSTOM))
        for coordinate in () if part in codes else part:
            put_choice(round(coordinate * 2e6) & ~1, COORDINATE)
    if cicp[1] in (4, 5):
        put(1 | round(1e7 / colour.GAMMAS[cicp[1]]) << 1, 25)
    else:
        put(0, 1)
        put_choice(cicp[1] if cicp[1] in (1, 8, 16, 17, 18) else 13)
    put_choice(1)  # relative colorimetric
    put(old >> header.colour_end, 3)  # no extensions; the default transform
    return value.to_bytes((length + 7) // 8, "little") + codestream[(header.colour_end + 10) // 8 :]
