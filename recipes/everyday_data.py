"""Builds the training set of the built-in segmenter (see docs/segment.md), in two stages.

    python recipes/everyday_data.py CLONES OUTPUT        writes `labelled`, `validation` and `test`
    python recipes/everyday_data.py CLONES OUTPUT FIRST  writes `model-labelled`

CLONES holds plain clones of the repositories; FIRST is a model trained on `labelled`.
Needs pycocotools and transformers.
"""

import sys
from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import scipy.io
import torch
from PIL import Image
from pycocotools.coco import COCO

import restore_cli
from restore_cli.images.feed import Feed
from restore_cli.masks.classes import IGNORED, published
from restore_cli.models.layers.convolution import enlarged

# A label, and the names and supercategories in COCO that it stands for. The rest is unknown.
FROM_COCO = {
    "wall": "wall",
    "building": "building-other,house,skyscraper,roof",
    "sky": "sky",
    "floor": "floor,rug,mat",
    "tree": "tree,branch,bush,leaves",
    "ceiling": "ceiling",
    "road": "road,pavement",
    "bed": "bed",
    "grass": "grass",
    "cabinet": "cabinet,cupboard",
    "person": "person,tie",
    "earth": "dirt,sand,gravel,mud",
    "table": "dining table,table,desk-stuff",
    "mountain": "mountain,hill",
    "chair": "chair",
    "car": "car",
    "water": "sea,river,water-other",
    "sofa": "couch",
    "food": "food,food-stuff",
    "animal": "animal",
    "unknown": "",
    "road or earth or grass or floor": "ground-other,playingfield,railroad,platform",
    "earth or mountain": "snow,rock,stone",
    "tree or grass or unknown": "plant-other,moss,straw",
    "table or cabinet or chair or sofa or bed or unknown": "furniture-other,counter",
    "bed or sofa or unknown": "pillow,blanket",
    "building or unknown": "window-other,door-stuff,bridge",
    "food or unknown": "bowl",
    "car or unknown": "truck",
    "ignore": "other,metal,plastic,wood,solid-other,structural-other,cage,net,fog,clothes,cloth,"
    "textile-other,backpack,handbag,mirror-stuff",
}
CLASSES = [name for name in FROM_COCO if " or " not in name and name != "ignore"]
FOREGROUND = "person or animal or car or unknown"
BACKGROUND = " or ".join(name for name in CLASSES if name not in ("person", "animal"))
STANFORD = ["sky", "tree", "road or earth", "grass", "water", "building", "mountain", FOREGROUND]
ADE20K = {entry.name: entry for entry in published("ade20k")}
VALUES = {
    name: ADE20K[name].value if name in ADE20K else IGNORED if name == "ignore" else 200 + number
    for number, name in enumerate(dict.fromkeys([*FROM_COCO, *STANFORD, BACKGROUND]))
}
# What ImageNet's pictures show, by their position. The others show something unknown.
IMAGENET = {
    "animal": range(398),
    "food": [*range(924, 958), *range(959, 966), 987],
    "car": [436, 468, 511, 609, 627, 656, 661, 751, 817],
    "chair": [423, 559, 765, 857],
    "sofa": [831],
    "bed": [564, 750],
    "table": [526, 532],
    "cabinet": [493, 495, 548, 553, 648, 894],
    "building": [410, 425, 437, 449, 483, 497, 498, 580, 660, 663, 668, 698, 832],
    "mountain": [970, 972, 976, 979, 980],
    "water": [975, 977, 978],
    "person": [981, 982, 983],
}
FURNITURE = [CLASSES.index(name) for name in ("chair", "sofa", "bed", "table", "cabinet")]
DETECTED = [*map(CLASSES.index, ("person", "animal", "car")), *FURNITURE[:3]]  # DETR misses few
# Where a class is hinted at, it takes the logit of what the first model mistakes it for.
MISTAKEN = dict.fromkeys(FURNITURE, FURNITURE) | {CLASSES.index("car"): [CLASSES.index("unknown")]}
HINT, CONFIDENT = 3.0, 0.7  # what a name or a box adds to a logit; the least chance that is kept

Sample = tuple[str, np.ndarray, np.ndarray]


def read(path: Path, mode: str = "RGB") -> np.ndarray:
    return np.array(Image.open(path).convert(mode))


def sized(pixels: np.ndarray, tokens: int) -> np.ndarray:
    """With this many of the encoder's tokens along the shorter side."""
    shape = pixels.shape[1::-1]
    size = [16 * min(2 * tokens, round(tokens * side / min(shape))) for side in shape]
    method = Image.Resampling.BICUBIC if pixels.ndim == 3 else Image.Resampling.NEAREST
    return np.array(Image.fromarray(pixels).resize((size[0], size[1]), method))


def label_of(category: dict[str, str]) -> str:
    listed = {word: label for label, words in FROM_COCO.items() for word in words.split(",")}
    return listed.get(category["name"]) or listed.get(category["supercategory"], "unknown")


@cache
def coco_file(clones: Path, kind: str, split: str) -> Any:
    return COCO(
        clones / f"taming-transformers/data/coco_annotations_100/annotations/{kind}_{split}.json"
    )


def coco(clones: Path) -> Iterator[Sample]:
    for path in sorted(clones.glob("taming-transformers/data/coco_annotations_100/*/*.jpg")):
        pixels = read(path)
        labels = np.full(pixels.shape[:2], IGNORED, np.uint8)
        for kind in ("stuff", "instances"):
            file = coco_file(clones, kind, path.parent.name)
            for part in sorted(file.imgToAnns[int(path.stem)], key=lambda part: -part["area"]):
                labels[file.annToMask(part) > 0] = VALUES[label_of(file.cats[part["category_id"]])]
        yield f"coco-{path.stem}", pixels, labels


def stanford(clones: Path) -> Iterator[Sample]:
    """The pictures with the most water, mountain, grass and building, and every tenth."""
    folder = clones / "offroad_net/iccv09Data"
    paths = sorted(folder.glob("images/*.jpg"))
    masks = [np.loadtxt(folder / f"labels/{path.stem}.regions.txt", np.int8) for path in paths]
    chosen = set(range(0, len(paths), 10))
    for value, count in ((4, 55), (6, 55), (3, 30), (5, 15)):
        chosen |= set(np.argsort([-(mask == value).mean() for mask in masks])[:count])
    table = np.array([*(VALUES[name] for name in STANFORD), IGNORED], np.uint8)
    for index in sorted(chosen):
        yield f"stanford-{paths[index].stem}", read(paths[index]), table[masks[index]]


def at_night(pixels: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sky = cv2.GaussianBlur((labels == VALUES["sky"]).astype(np.float32), (0, 0), 1)[..., None]
    lamps = rng.uniform(0.3, 0.9) * np.array([1, 0.9, 0.7]) ** rng.uniform(-0.5, 1.5)
    dark = rng.uniform(0.02, 0.25) * np.array([0.45, 0.6, 1]) ** rng.uniform(-0.3, 1.5)
    night = (pixels / 255) ** 1.8 * (sky * dark + (1 - sky) * lamps)
    return (255 * night + rng.normal(0, 2, night.shape)).clip(0, 255).astype(np.uint8)


def labelled(clones: Path) -> Iterator[Sample]:
    """COCO's pictures, less every fourth, come three times: whole, and as two closer views."""
    rng = np.random.default_rng(0)
    kept = [sample for number, sample in enumerate(coco(clones)) if number % 4]
    for name, pixels, labels in [*kept, *stanford(clones)]:
        is_coco = name.startswith("coco")
        yield name, *(sized(x, 24 if is_coco else 18) for x in (pixels, labels))
        if (labels == VALUES["sky"]).mean() > 0.15 and rng.random() < 0.35:
            yield f"{name}-night", sized(at_night(pixels, labels, rng), 18), sized(labels, 18)
        for way in (-1, 1) if is_coco else ():
            side = int(min(labels.shape) * rng.uniform(0.45, 0.9))
            top, left = (rng.integers(n - side) for n in labels.shape)
            views = (x[top : top + side, left : left + side][:, ::way] for x in (pixels, labels))
            yield f"{name}-closer{1 + way}", *(sized(x, 20) for x in views)


def unlabelled(clones: Path) -> Iterator[tuple[str, Path, str | None, np.ndarray | None]]:
    """A name, a picture, the class of its subject, and its subject's mask, where they are known."""
    for number, path in enumerate(sorted(clones.glob("imagenet-sample-images/*.JPEG"))):
        subject = next((name for name, where in IMAGENET.items() if number in where), "unknown")
        if subject != "animal" or number % 5 == 0:
            yield f"imagenet-{number:03}", path, subject, None
    for path in sorted(clones.glob("taming-transformers/data/open_images_annotations_100/*/*.jpg")):
        yield f"openimages-{path.stem}", path, None, None
    for path in sorted(clones.glob("U2Net-ECSSD-Evaluation/data/ECSSD/images/*.jpg"))[::4]:
        mask = read(path.parents[1] / f"ground_truth_mask/{path.stem}.png", "L") > 127
        yield f"ecssd-{path.stem}", path, None, mask
    for path in sorted(clones.glob("clothing-co-parsing/photos/*.jpg"))[:240:6]:
        parts = scipy.io.loadmat(path.parents[1] / f"annotations/pixel-level/{path.stem}.mat")
        yield f"ccp-{path.stem}", path, "person", parts["groundtruth"] > 0


@cache
def detector() -> Any:
    """With transformers' own ResNet, whose keys differ from timm's, which needs torchvision."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    keys = {}
    for number, (old, new) in enumerate((("conv", "convolution"), ("bn", "normalization"))):
        keys[rf"model\.{old}1\."] = f"model.embedder.embedder.{new}."
        keys[rf"downsample\.{number}\."] = f"shortcut.{new}."
        keys |= {rf"\.{old}{n + 1}\.": f".layer.{n}.{new}." for n in range(3)}
    keys |= {rf"\.layer{n + 1}\.": f".encoder.stages.{n}.layers." for n in range(4)}
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    name = "facebook/detr-resnet-50"
    return DetrForObjectDetection.from_pretrained(name, config=config, key_mapping=keys).eval()


def detect(path: Path) -> Iterator[tuple[int, float, list[float]]]:
    """COCO's category, the chance, and the box's centre and size as shares of the picture's."""
    pixels = (sized(read(path), 24) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    found = detector()(torch.from_numpy(pixels).float()[None].permute(0, 3, 1, 2))
    chances, categories = found.logits[0].softmax(1)[:, :-1].max(1)
    return zip(categories.tolist(), chances.tolist(), found.pred_boxes[0].tolist(), strict=True)


def hint_for(index: int) -> float:
    """A strong hint would make a person or an animal spread into the background."""
    return HINT if index in MISTAKEN else HINT / 6


def box_hints(clones: Path, path: Path, shape: tuple[int, ...]) -> np.ndarray:
    hints, categories = np.zeros(shape, np.float32), coco_file(clones, "instances", "val2017").cats
    hints[DETECTED] = -HINT
    for category, chance, (x, y, width, height) in detect(path):
        label = label_of(categories[category]) if category in categories else "ignore"
        if chance > 0.5 and label != "ignore":
            rows, columns = (
                slice(max(0, int((centre - size / 2) * n)), int((centre + size / 2) * n) + 1)
                for centre, size, n in ((y, height, shape[1]), (x, width, shape[2]))
            )
            index = CLASSES.index(label.split()[0])
            box = hints[index, rows, columns]
            np.maximum(box, hint_for(index) * (chance > 0.85), out=box)
    return hints


@torch.no_grad()
def model_labelled(clones: Path, first: Path) -> Iterator[Sample]:
    """What the first model is sure of, once it has been told what else is known."""
    network: Any = restore_cli.load("segment", weights=first, precision="fp32").engine.network
    table = np.array([VALUES[name] for name in CLASSES], np.uint8)
    for name, path, subject, mask in unlabelled(clones):
        pixels = sized(read(path), 18)
        shown = Feed.of(restore_cli.Picture(pixels)).for_segmenting(*pixels.shape[:2], smooth=True)
        image = torch.from_numpy(shown)[None].permute(0, 3, 1, 2)
        logits = enlarged(network.decode(image, network.encoder(image)), 2)[0].numpy()
        hints, guess = np.zeros_like(logits), logits[:, ::8, ::8].argmax(0)
        if mask is None and subject != "animal" and np.isin(guess, DETECTED).mean() > 0.12:
            hints = box_hints(clones, path, logits.shape)
        if subject and mask is None:
            hints[CLASSES.index(subject)] += hint_for(CLASSES.index(subject))
        guessed = logits.copy()
        for hinted, mistaken in MISTAKEN.items():
            likeliest = guessed[[hinted, *mistaken]].max(0)
            np.copyto(logits[hinted], likeliest, where=hints[hinted] > 0)
        chances = torch.from_numpy(logits + hints).softmax(0).numpy()
        labels = np.where(chances.max(0) > CONFIDENT, table[chances.argmax(0)], IGNORED)
        if subject == "animal":
            labels[np.isin(labels, [VALUES[name] for name in ("unknown", "food")])] = IGNORED
        if mask is not None:
            mask = sized(mask, 18)
            votes = chances[:, mask].mean(1)
            subject = subject or CLASSES[votes.argmax()]
            if subject not in ("person", "animal") or votes[CLASSES.index(subject)] <= 0.6:
                continue
            near = cv2.dilate(mask.astype(np.uint8), np.ones((17, 17), np.uint8)) > 0
            labels[near & np.isin(labels, [VALUES[subject], IGNORED])] = VALUES[BACKGROUND]
            labels[mask] = VALUES[subject]
        if subject != "unknown" or (labels < VALUES["unknown"]).mean() > 0.5:
            yield name, pixels, labels.astype(np.uint8)


def write(folder: Path, samples: Iterator[Sample], names: Collection[str] = VALUES) -> None:
    """A label that is not among `names` is ignored."""
    for side in ("images", "labels"):
        (folder / side).mkdir(parents=True)
    lines = (f"{value} {name if name in names else 'ignore'}\n" for name, value in VALUES.items())
    (folder / "classes.txt").write_text("".join(lines))
    for name, *maps in samples:
        for side, pixels in zip(("images", "labels"), maps, strict=True):
            Image.fromarray(pixels).save(folder / side / f"{name}.png", compress_level=1)


def main(clones: Path, output: Path, first: Path | None = None) -> None:
    if first:
        write(output / "model-labelled", model_labelled(clones, first))
    else:
        write(output / "test", islice(coco(clones), 0, None, 4), CLASSES)
        samples = list(labelled(clones))
        held = tuple(sorted({name[:17] for name, *_ in samples if "coco" in name})[2::5])
        write(output / "labelled", (s for s in samples if not s[0].startswith(held)))
        write(output / "validation", (s for s in samples if s[0].startswith(held)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
