"""Draws a street, because scikit-image has no photograph of one. Lengths are in metres."""

import cv2
import numpy as np
from skimage import data

WIDTH, HEIGHT, FOCUS, HORIZON, EYE = 1800, 1200, 1250, 700, 1.7
KERB, WALL, HOUSE, FARTHEST = 3.6, 6.5, 9, 110
PLASTER = np.array([(0.7, 0.4, 0.3), (0.85, 0.78, 0.64), (0.56, 0.36, 0.3), (0.74, 0.72, 0.7)])


def textured(texture: np.ndarray, u: np.ndarray, v: np.ndarray, scale: float) -> np.ndarray:
    places = ((axis * scale % 512).astype(np.float32) for axis in np.broadcast_arrays(u, v))
    values = cv2.remap(texture, *places, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
    return (0.65 + 0.35 * values / texture.mean())[..., None]


def ground(across: np.ndarray, depth: np.ndarray) -> np.ndarray:
    road = textured(data.gravel(), across, depth, 400) * (0.33, 0.33, 0.35)
    road[(abs(across) < 0.07) & (depth % 5 < 2.5) | (abs(abs(across) - KERB + 0.3) < 0.05)] = 0.82
    slabs = textured(data.gravel(), across, depth, 600) * (0.66, 0.63, 0.58)
    slabs[(abs(across) % 0.6 < 0.02) | (depth % 0.9 < 0.03) | (abs(across) < KERB + 0.1)] *= 0.7
    return np.where(abs(across[..., None]) < KERB, road, slabs)


def houses(along: np.ndarray, up: np.ndarray, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their colours, and where they stand."""
    number = (along // HOUSE).astype(int) + side
    roof, bay, storey = 3.2 * (2 + number * 7 % 5 // 3) + 0.8, along % 2.25, up % 3.2
    wall = PLASTER[number % 4] * textured(data.brick(), up, along, 250)
    wall *= np.where(side, 0.8, 1.05)[..., None]
    wall[(abs(bay - 1.1) < 0.62) & (abs(storey - 1.85) < 0.95) | (up > roof - 0.3)] = 0.86
    panes = (abs(abs(bay - 1.1) - 0.28) < 0.24) & (abs(abs(storey - 1.85) - 0.43) < 0.4)
    wall[panes] = (0.14, 0.18, 0.23)
    wall[(along % HOUSE < 0.15) | (up < 0.35)] *= 0.55
    return wall, (up > 0) & (up < roof) & (along < FARTHEST)


def place(across: float, up: float, depth: float) -> tuple[int, int]:
    return round(WIDTH / 2 + across * FOCUS / depth), round(HORIZON + (EYE - up) * FOCUS / depth)


def plant(canvas: np.ndarray, rng: np.random.Generator, across: float, depth: float) -> None:
    ends, metre = [place(across, up, depth) for up in (0, 4)], FOCUS / depth
    cv2.line(canvas, *ends, (0.24, 0.18, 0.13), round(0.25 * metre))
    for _ in range(45):
        twig = rng.normal((across, 4.6), (0.75, 0.85))
        for leaf in rng.normal(twig, 0.22, (110, 2)):
            green = np.array((0.25, 0.4, 0.14)) * rng.uniform(0.5, 1.3) * (1 + leaf[1] - twig[1])
            cv2.circle(canvas, place(*leaf, depth), max(1, round(0.04 * metre)), green.tolist(), -1)


def street(rng: np.random.Generator) -> np.ndarray:
    down, right = (np.indices((HEIGHT, WIDTH)) + 0.5 - [[[HORIZON]], [[WIDTH / 2]]]) / FOCUS
    clouds = sum(
        cv2.resize(rng.normal(0, 1 / n, (2 * n, n)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
        for n in (4, 8, 16, 32)
    )
    canvas = 1 - (0.1 - down + clouds * down).clip(0, 1)[..., None] * (0.9, 0.55, 0.15)
    canvas[HORIZON:] = ground(right[HORIZON:] * EYE / down[HORIZON:], EYE / down[HORIZON:])
    for across in range(-9, 10, 2):
        plant(canvas, rng, across, FARTHEST)
    along = WALL / abs(right)
    walls, standing = houses(along, EYE - down * along, right > 0)
    canvas[standing] = walls[standing]
    for across, depth in ((-4.6, 48), (4.6, 34), (-4.6, 26), (4.6, 15)):
        plant(canvas, rng, across, depth)
    return cv2.resize(canvas, (451, 300), interpolation=cv2.INTER_AREA)
