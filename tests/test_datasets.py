import shlex
from pathlib import Path

import numpy as np
import pytest
from conftest import write
from scipy.io import savemat

from restore_cli import ImageError, UsageError
from restore_cli.data import annotations, datasets, pairing
from restore_cli.masks import classes as class_lists


def each(pattern, partner, keys=(1, 2, 3)):
    return {pattern.format(key): partner.format(key) for key in keys}


def touch(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()


def found(*arguments, **options):
    pairs = datasets.find(*(a and Path(a) for a in arguments or ["set"]), **options).pairs
    return {p.input.as_posix()[4:]: p.target.as_posix()[4:] for p in pairs}


def suggested(**options):
    """The arguments of `find` in the command that its refusal gives."""
    with pytest.raises(UsageError) as refusal:
        datasets.find(Path("set"), command="COMMAND", **options)
    match shlex.split(str(refusal.value).split("COMMAND")[1]):
        case ["--input", inputs, "--target", targets]:
            return None, inputs, targets
        case [*_, folder]:
            return (folder,)


LAYOUTS = {
    "spaces": each("Noisy Images/{}.png", "Ground Truth/{}.png"),
    "plain": {"input/a.png": "target/a.png", "input/b.jpg": "target/b.png"},
    "gopro": each("s{}/blur/1.png", "s{}/sharp/1.png"),
    "scenes inside": each("input/s{}/1.png", "target/s{}/1.png"),
    "ohaze": {"Hazy/01_outdoor_hazy.jpg": "GT/01_outdoor_GT.jpg"},
    "rain": each("rain-{}.png", "norain-{}.png", ("001", "010")),
    "rain100": {"rainy/rain-001.png": "norain-001.png"},
    "rain200": {"rain/norain-1x2.png": "norain/norain-1.png"},
    "in a marked folder": each("rain/rain-{}.png", "rain/norain-{}.png"),
    "sidd": each("{}_S6/NOISY_SRGB_010_1.png", "{}_S6/GT_SRGB_010_1.png"),
    "sidd blocks": each("noisy/1_{}.png", "GT/1_{}.png", (1, 11)),
    "polyu": each("toy_{}_real.JPG", "toy_{}_mean.JPG", (1, 10)),
    "sots": each("hazy/1400_{}.png", "clear/1400.png") | {"hazy/140_0.8_0.2.jpg": "clear/140.png"},
    "mspfn": each("inputcrop/{}.png", "cleancrop/{}.png"),
    "reds": each("train_blur/000/{}.png", "train_sharp/000/{}.png"),
    "levin": each("im1_kernel{}_img.png", "gt/im1.png"),
    "marked files": each("X{}_noise.png", "X{}_gt.png"),
    "marked folders": each("X_noise/{}.png", "X_gt/{}.png"),
    "one side marked": each("{}_noisy.png", "{}.png"),
    "accents": {"input/e\u0301.png": "target/\xe9.png"},
}
MASK_LAYOUTS = {
    "plain": each("images/{}.jpg", "labels/{}.png"),
    "cityscapes": each(
        "leftImg8bit/val/ulm/ulm_{}_19_leftImg8bit.png",
        "gtFine/val/ulm/ulm_{}_19_gtFine_labelTrainIds.png",
    ),
    "ecssd": each("images/000{}.jpg", "ground_truth_mask/000{}.png"),
    "suffix": each("images/{}.png", "labels/{}_L.png"),
    "one folder": each("{}.jpg", "{}_mask.png"),
}
UNCERTAIN = {
    "before": each("before/{}.png", "after/{}.png"),
    "low": each("low/{}.png", "high/{}.png"),
    "named after folders": each("Low/low0{}.png", "Normal/normal0{}.png"),
    "unknown": each("A/{}.jpg", "B/{}.png", ("cat", "dog")),
    "one known": each("noisy/{}.png", "original/{}.png"),
    "negated": each("rain/{}.png", "no_rain/{}.png"),
    "scenes": each("s1/before/{}.png", "s1/after/{}.png") | {"s2/before/1.png": "s2/after/1.png"},
    "several inputs": each("foggy/{}_1.png", "ref/{}.png") | each("foggy/{}_2.png", "ref/{}.png"),
    "suffixes": each("{}_before.png", "{}_after.png"),
    "one suffix": each("{}.png", "{}_edit.png"),
    "prefixes": each("low_{}.png", "high_{}.png"),
    "extensions": each("{}.jpg", "{}.png"),
    "inside": each("{}.png", "originals/{}.png"),
    "other depths": each("LR_bicubic/X2/000{}x2.png", "HR/000{}.png"),
    "names in scenes": each("s{}/before.png", "s{}/after.png"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pairs_are_found_by_name(layout):
    touch(*LAYOUTS[layout], *LAYOUTS[layout].values(), "rainy/rainstreak-001.png", "gt/kernel1.png")
    assert found() == LAYOUTS[layout]


@pytest.mark.parametrize("layout", MASK_LAYOUTS)
def test_masks_are_found_by_name(layout):
    touch(*MASK_LAYOUTS[layout], *MASK_LAYOUTS[layout].values(), "gtFine/a_gtFine_color.png")
    assert found(masks=True) == MASK_LAYOUTS[layout]


@pytest.mark.parametrize("layout", UNCERTAIN)
def test_twins_are_never_clean_and_the_suggested_command_works(layout):
    touch(*UNCERTAIN[layout], *UNCERTAIN[layout].values())
    assert found(*suggested()) == UNCERTAIN[layout]
    assert not any(pair.input for pair in datasets.find(None, None, Path("set")).pairs)


def test_a_few_pairs_among_photos_are_not_clean():
    touch(
        *(f"{n}.jpg" for n in range(40)), *(f"x/{s}/{n}.png" for s in ("input", "gt") for n in "ab")
    )
    assert found(*suggested()) == each("x/input/{}.png", "x/gt/{}.png", "ab")


def test_ordinary_photos_are_clean():
    names = [f"{year}/IMG_{year}{n}.jpg" for year in (23, 24) for n in range(5)]
    names += [f"{kind}_{n}.jpg" for kind in ("cat", "dog") for n in range(9)]
    touch(*names, "rain.jpg", "clear.jpg", "train.jpg", "test.jpg", "23/cover.jpg", "24/cover.jpg")
    assert [pair.input for pair in datasets.find(Path("set")).pairs] == [None] * 34


def test_damaged_pictures_alone_are_not_clean():
    touch("noisy/a.png", "noisy/b.png")
    with pytest.raises(UsageError, match=r"named as damaged.*--target set"):
        datasets.find(Path("set"))


def test_a_word_that_marks_photos_beside_masks_pairs_no_pictures():
    touch(*each("rain_{}.png", ""), *(f"img_{n}.png" for n in (1, 2, 3)))
    with pytest.raises(UsageError, match="--target set"):
        found()


def test_what_is_left_out_is_noted():
    touch("blur/1.png", "blur_gamma/1.png", "sharp/1.png")
    assert "blur_gamma" in datasets.find(Path("set")).notes[0]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("picture", "partner", "masks"),
    [
        ("{}/input/N.png", "{}/target/N.png", False),
        ("{}/before/N.png", "{}/after/N.png", False),
        ("input/{}/N.png", "target/{}/N.png", False),
        ("{}_blur/{}N.png", "{}_sharp/{}N.png", False),
        ("{}_blur/N.png", "{}_sharp/N.png", False),
        ("{}/sN/blur/1.png", "{}/sN/sharp/1.png", False),
        ("images/{}ing/N.jpg", "annotations/{}ing/N.png", True),
        ("{}/{}N.png", "{}annot/{}N.png", True),
    ],
)
def test_splits_are_never_merged(picture, partner, masks, training):
    def split(name):
        return each(*(x.replace("{}", name).replace("N", "{}") for x in (picture, partner)))

    for name in ("train", "test"):
        touch(*split(name), *split(name).values())
    options = {"masks": masks, "training": training}
    assert found(*suggested(**options), **options) == split("train" if training else "test")


@pytest.mark.parametrize(
    "names",
    [
        ("train/a", "val/b"),
        ("a", "test/b"),
        ("our485/a", "eval15/b"),
        ("train_1", "test_2"),
        ("Train400/a", "TestSet/b"),
    ],
)
def test_splits_of_clean_pictures_are_never_merged(names):
    touch(*(f"{name}.png" for name in names))
    with pytest.raises(UsageError, match="never merged"):
        datasets.find(Path("set"))


def test_splits_that_share_names_are_not_offered_as_the_two_sides():
    touch(*(f"{split}/{number}.png" for split in ("train", "test") for number in range(4)))
    assert (suggested(training=True), suggested()) == (("set/train",), ("set/test",))


def test_two_sides_are_not_two_clean_sets_and_one_folder_is_not_two_sides(restore):
    touch(*(f"{side}/{number}.png" for side in ("before", "after") for number in range(4)))
    train = ("train", "denoise", "-o", "a.safetensors")
    restore(*train, "--data", "set/before", "--data", "set/after").refused(2, "matching names")
    restore(*train, "--input", "set/after", "--target", "set/after/").refused(2, "same pictures")


def test_named_sides_may_lie_inside_each_other_but_not_span_splits():
    touch("1.png", "2.png", "ref/1.png", "ref/2.png")
    assert (
        found(None, "set", "set/ref")
        == found("set", ".", "ref")
        == each("{}.png", "ref/{}.png", "12")
    )
    touch(*(f"{side}/{split}/1.png" for side in "xy" for split in ("train", "val")))
    with pytest.raises(UsageError, match="--input set/x/val --target set/y/val"):
        found("set", "x", "y")


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("input/b.png", "No partner.*b.png"),
        ("target/b.png", "No partner.*b.png"),
        ("input/a_2.png", "No partner.*a_2.png"),
        ("target/a.jpg", "fits both"),
        ("noisy/a.png", "both inputs"),
    ],
)
def test_doubtful_pairs_are_named(extra, words):
    touch("input/a.png", "target/a.png", extra)
    with pytest.raises(UsageError, match=words):
        found()


def located(*results, source="set/out"):
    touch(*(f"out/{name}.png" for name in results))
    pairs = [pairing.Pair(f"rain-{n}", None, Path(f"norain-{n}.png")) for n in (1, 10)]
    return [path.stem for path in pairing.locate(Path(source), pairs)]


@pytest.mark.parametrize(
    "form", ["rain-{}", "norain-{}", "rain-{}_SwinIR", "rain-{}x4", "rain-{}-0.5"]
)
def test_results_may_have_any_one_suffix(form):
    names = [form.format(n) for n in (1, 10)]
    assert located(*names, "rain-100", "rain-1_segmented_overlay") == names


def test_several_results_for_a_picture_are_a_question():
    with pytest.raises(UsageError, match=r"--restored 'set/out/\*' or --restored 'set/out/\*_b'"):
        located("rain-1", "rain-10", "rain-1_b", "rain-10_b")
    assert located(source="set/out/*_b") == ["rain-1_b", "rain-10_b"]
    assert located(source="set/out/*") == ["rain-1", "rain-10"]


def test_sidd_blocks():
    arrays = np.random.default_rng(0).integers(0, 256, (2, 2, 3, 4, 5, 3), np.uint8)
    for name, array in zip(datasets.SIDD, arrays, strict=True):
        savemat(name, {name[:-4]: array}, do_compression=True)
    dataset = datasets.find(Path())
    assert (len(dataset.pairs), dataset.files) == (6, set(map(Path, datasets.SIDD)))
    name, *paths = dataset.pairs[3]
    assert name == "2_1"
    assert np.array_equal([datasets.read(path).pixels for path in paths], arrays[:, 1, 0])
    Path(datasets.SIDD[0]).write_text("<html>")
    with pytest.raises(ImageError, match="not a whole"):
        datasets.find(Path())


def classes_in(text):
    Path("classes.txt").write_text(text, "utf-8")
    classes, ignored = class_lists.read(Path("classes.txt"))
    return {entry.name: entry.value for entry in classes}, ignored


@pytest.mark.parametrize(
    "text",
    [
        "void\nsky\nroad",
        "# my classes\nvoid\n\nsky  # above\nroad\n",
        "class_name\nvoid\nsky\nroad",
        "__ignore__\nvoid\nsky\nroad",
        "id,name\n0,void\n1,sky\n2,road",
        '"Value";"Class name";"Colour"\n"0";"void";"#000000"\n"1";"sky";"#0000FF"\n2;road;',
        "0;void;\n1;sky;\n2;road;\n;;",
        "road 2\nsky 1\nvoid 0",
        "2=road\n1 = sky\n0=void",
        "void: 0\nsky: 1\nroad: 2",
        "names:\n  0: void\n  1: 'sky'\n  2: road",
        "0. void\n1) sky\n2 - road",
        "0\tvoid\t0 0 0\n1\tsky\t0 0 255\n2\troad\t9 9 9",
        "name,r,g,b\nvoid,0,0,0\nsky,0,0,255\nroad,9,9,9",
        "0 0 0 void\n0 0 255 sky\n9 9 9 road",
    ],
)
def test_class_lists_as_people_write_them(text):
    assert classes_in(text) == ({"sky": 1, "road": 2}, {0})


def test_class_names_may_hold_numbers():
    assert classes_in("0 type 1\n1 type 2\n2 3d print")[0] == {
        "type 1": 0,
        "type 2": 1,
        "3d print": 2,
    }


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("My classes\nsky\nroad", 1),
        ("label\nbottle\ncap", 1),
        ("CamVid\n0 sky\n1 road", 1),
        ("0 sky\nroad\n2 tree", 2),
        ("7 road 0\n8 sidewalk 1", 1),
        ("-1 void\n0 sky\n1 road", 1),
        ("0 sky\n1\n2 road", 2),
        ("0 sky\n0 road", 2),
        ("0 sky\n256 road", 2),
        ('[\n"sky",\n"road"\n]', 1),
        ("0;sky;above us\n1;road;below", 1),
    ],
)
def test_doubtful_class_lists_are_refused_by_line(text, line):
    with pytest.raises(UsageError, match=f"line {line}:"):
        classes_in(text)


def test_a_class_list_is_found_beside_a_split():
    touch("test/images/a.png", "test/labels/a.png", "val/a.png", "valannot/a.png")
    Path("set/classes.txt").write_text("sky\nroad")
    for sides in ([Path("set/test")], [None, Path("set/val"), Path("set/valannot")]):
        assert len(datasets.find(*sides, masks=True).classes) == 2


def test_white_in_a_binary_mask_is_not_silently_ignored():
    mask = Path(write("a.png", np.uint8([[0, 255]])))
    with pytest.raises(ImageError, match="'255 object' or '255 ignore'"):
        annotations.read(mask, class_lists.named(["background", "object"]), ())
