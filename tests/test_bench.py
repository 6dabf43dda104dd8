import csv
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import decibels, noisy, photo, tiny, write
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from restore_cli.evaluation import metrics


def volume_ssim(a, b):
    def mean(x):
        return gaussian_filter(x.astype(float), 1.5, mode="nearest", radius=5)

    covariance = mean(a * b) - mean(a) * mean(b)
    variances = mean(a * a) + mean(b * b) - mean(a) ** 2 - mean(b) ** 2
    light = (2 * mean(a) * mean(b) + 1e-4) / (mean(a) ** 2 + mean(b) ** 2 + 1e-4)
    return np.mean(light * (2 * covariance + 9e-4) / (variances + 9e-4))


@settings(max_examples=30)
@given(
    height=st.integers(11, 60),
    width=st.integers(11, 60),
    channels=st.sampled_from([1, 3]),
    sigma=st.floats(1, 80),
    contrast=st.sampled_from([0.02, 1]),
)
def test_metrics_equal_scikit_image(height, width, channels, sigma, contrast):
    clean = 255 - (photo(height, width)[..., :channels] * contrast).astype(np.uint8)
    a, b = noisy(clean, sigma) / 255, clean / 255
    ours = a.astype(np.float32), b.astype(np.float32)
    assert metrics.psnr(*ours) == pytest.approx(peak_signal_noise_ratio(b, a), abs=1e-4)
    common = {"data_range": 1, "channel_axis": 2}
    expected = {
        "uniform": structural_similarity(a, b, **common),
        "gaussian": structural_similarity(
            a, b, gaussian_weights=True, use_sample_covariance=False, **common
        ),
        "matlab": volume_ssim(a, b),
    }
    wide = structural_similarity(a, b, data_range=2, channel_axis=2)
    assert metrics.ssim(*ours, "uniform", data_range=2) == pytest.approx(wide, abs=1e-4)
    for variant, value in expected.items():
        assert metrics.ssim(*ours, variant) == pytest.approx(value, abs=1e-4), variant


def make_set(*names):
    for index, name in enumerate(names or ("a", "b")):
        write(f"set/input/{name}.png", noisy(photo(), 10 + 5 * index))
        write(f"set/target/{name}.png", photo())


def test_json_follows_the_contract(restore):
    make_set()
    torch.save(tiny("restormer").state_dict(), "w.pth")
    lite, other = restore(
        "bench", "denoise", "set", "-m", "lite", "--weights", "w.pth", "--json"
    ).records
    assert (lite["task"], lite["model"], other["model"]) == ("denoise", "lite", "w.pth")
    assert len(lite["weights_sha256"]) == 64
    assert lite["protocol"]["channel"] == "rgb"
    assert lite["images"][0]["input_psnr"] == pytest.approx(decibels(noisy(photo(), 10), photo()))
    assert lite["mean"]["psnr"] == pytest.approx(np.mean([row["psnr"] for row in lite["images"]]))
    assert lite["mean"]["psnr"] > lite["mean"]["input_psnr"] == other["mean"]["input_psnr"]
    assert lite["seconds_per_megapixel"] > 0 < lite["peak_memory_mb"]


def test_scoring_written_files_gives_the_same_figure(restore):
    make_set()
    restore("denoise", "set/input/a.png", "set/input/b.png", "-o", "out")
    Path("out/a.png").rename("out/a_denoised.png")
    ours, files = restore(
        "bench", "denoise", "set", "-m", "lite", "--restored", "out", "--json"
    ).records
    assert files["mean"] == pytest.approx(ours["mean"], abs=1e-3)
    Path("out/b.png").unlink()
    restore("bench", "denoise", "set", "--restored", "out").refused(2, "named like b")


def test_identical_pictures_give_a_number(restore):
    make_set()
    (report,) = restore("bench", "denoise", "set", "--restored", "set/target", "--json").records
    assert (report["mean"]["psnr"], report["mean"]["ssim"]) == (100, pytest.approx(1))


def test_protocols_and_overrides(restore):
    make_set("a")

    def input_psnr(*flags):
        return restore("bench", "derain", "set", "--json", *flags).records[0]["mean"]["input_psnr"]

    a, b = noisy(photo(), 10), photo()
    y = [rgb2ycbcr(x)[..., 0] for x in (a, b)]
    assert input_psnr() == pytest.approx(decibels(*np.round(y)), abs=1e-2)
    assert input_psnr("--no-round") == pytest.approx(decibels(*y), abs=1e-3)
    inner = decibels(a[4:-4, 4:-4], b[4:-4, 4:-4])
    assert input_psnr("--channel", "rgb", "--border", 4) == pytest.approx(inner)
    assert input_psnr("--protocol", "uformer-gopro") == pytest.approx(decibels(a, b))


def test_sigma_adds_the_papers_noise(restore):
    write("clean/a.png", photo()), write("clean/b.png", photo())
    restore("bench", "denoise", "clean").refused(2, "--sigma")
    (report,) = restore("bench", "denoise", "clean", "--sigma", 25, "--tile", 48, "--json").records
    noise = np.random.RandomState(0).normal(0, 25, photo().shape)
    assert [row["input_psnr"] for row in report["images"]] == pytest.approx(
        [decibels(noise, 0)] * 2
    )
    assert report["notes"] == ["2 of 2 pictures were tiled"]


def test_sots_indoor_targets_lose_their_frame(restore):
    write("x/1_1.png", photo()[10:-10, 10:-10]), write("y/1.png", photo())
    folders = ("--input", "x", "--target", "y")
    assert restore("bench", "dehaze", *folders, "--json").records[0]["mean"]["input_psnr"] == 100
    restore("bench", "denoise", *folders).refused(1, "1_1.png is 76x44", "1.png is 96x64")


def test_an_unreadable_picture_fails_the_run(restore):
    make_set()
    Path("set/input/b.png").write_text("x")
    ran = restore("bench", "denoise", "set", "--json")
    ran.refused(1, "b.png")
    assert ran.out == ""


def test_min_psnr_sets_the_status_and_no_model_is_replaced(restore):
    make_set()
    assert restore("bench", "denoise", "set", "--min-psnr", 20).status == 0
    restore("bench", "denoise", "set", "--min-psnr", 60).refused(1, "below")
    restore("bench", "deblur", "set").refused(1, "Cannot download deblur/restormer")


def test_names_stay_text_in_reports(restore):
    names = ["<img src=x onerror=alert(1)>", "=SUM(1,2)"]
    make_set(*names)
    restore("bench", "denoise", "set", "--csv", "r.csv", "--html", "r.html")
    with open("r.csv", newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == [names[0], f"'{names[1]}"]
    addresses, text, page = [], [], HTMLParser()
    page.handle_starttag = lambda _, pairs: addresses.extend(v for k, v in pairs if k == "src")
    page.handle_data = text.append
    page.feed(Path("r.html").read_text())
    assert [address[:15] for address in addresses] == ["data:image/png;"] * 4
    assert names[0] in "".join(text)
