import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import noisy, photo, tiny, write
from markdown_it import MarkdownIt
from scipy.io import savemat
from skimage.metrics import structural_similarity

from restore_cli.data import datasets
from restore_cli.evaluation import metrics


def pairs(folder="set", sides=("input", "target")):
    for name in "ab":
        write(f"{folder}/{sides[0]}/{name}.png", noisy(photo()))
        write(f"{folder}/{sides[1]}/{name}.png", photo())
        write(f"out/{name}.png", noisy(photo(), 5))


def street(split="test"):
    """As SegNet lays CamVid out: values from 0, with the last for void."""
    values = np.tile(np.uint8([0, 1, 2]).repeat(32), (64, 1))
    for name in "ab":
        write(f"CamVid/{split}/{name}.png", photo())
        write(f"CamVid/{split}annot/{name}.png", values)
        write(f"out/{name}.png", values if name == "a" else 0 * values)


def test_one_table_for_several_sets_sigmas_and_models(restore):
    write("CBSD68/a.png", photo(32, 32)), write("my_set & co/a.png", photo(24, 32))
    for folder in "xy":
        os.mkdir(folder)
        torch.save(tiny("restormer").state_dict(), f"{folder}/w.pth")
    models = ["-m", "lite", "--weights", "x/w.pth", "--weights", "y/w.pth"]
    records = restore(
        *("bench", "denoise", "CBSD68", "my_set & co", "--sigma", "15,25", "--sigma", 50, *models),
        *("--json", "--markdown", "t.md", "--latex", "t.tex", "--html", "t.html"),
    ).records
    assert [(r["dataset"], r["sigma"]) for r in records[:6]] == [
        (name, sigma) for name in ("CBSD68", "my_set & co") for sigma in (15, 25, 50)
    ]
    assert len({(r["model"], r["dataset"], r["sigma"]) for r in records}) == 18
    page = MarkdownIt("js-default").render(Path("t.md").read_text())
    rows = [re.findall("<t[dh].*?>(.*)</t[dh]>", row) for row in page.split("<tr>")[1:]]
    rows = {label: cells for label, *cells in rows}
    assert rows["PSNR / SSIM"][3] == "my_set &amp; co, sigma 15"
    best = [f"{record['mean']['psnr']:.2f}" for record in records[:6]]
    assert [cell.split("</")[0] for cell in rows["lite"]] == [f"<strong>{x}" for x in best]
    assert page.count("<strong>") == 12
    assert rows["restormer-gaussian (published)"] == ["34.39", "31.78", "28.59", "-", "-", "-"]
    latex = Path("t.tex").read_text()
    assert rf"lite & \textbf{{{best[0]}}}" in latex
    assert r"\multicolumn{3}{c}{my\_set \& co}" in latex
    assert "my_set &amp; co" in Path("t.html").read_text()


def test_published_figures_need_the_same_set_split_and_sigma(restore):
    torch.save(tiny("restormer").state_dict(), "w.pth")
    Path(".catalog.toml").write_text(
        'model = [{task = "denoise", name = "mine", file = "w.pth", '
        'scores = [{dataset = "BSD68", sigma = 25, psnr = 29.23}]}]'
    )
    sets = ["BSD68/original", "CBSD68", "BSD68/train"]
    for folder in sets:
        write(f"{folder}/a.png", photo(16, 16))
    command = ["bench", "denoise", *sets, "--sigma", "25,30", "-m", "mine"]
    records = restore(*command, "--json").records
    assert [r["published"] and r["published"]["psnr"] for r in records] == [29.23, *[None] * 5]
    assert re.search(r"original, sigma 25 .* 29\.23", restore(*command).out)


@pytest.mark.parametrize("option", ["--csv", "--html", "--markdown", "--latex"])
def test_reports_never_destroy_a_file(restore, option):
    pairs()
    Path("w.pth").write_text("weights"), Path("old").write_text("mine")
    os.link("set/target/b.png", "linked")
    command = ["bench", "denoise", "set", "--restored", "out", option]
    for name in ("set/input/a.png", "linked", "out/a.png", ".catalog.toml", "w.pth"):
        before = Path(name).read_bytes()
        restore(*command, name, "--overwrite", "--weights", "w.pth").refused(2, "is the input")
        assert Path(name).read_bytes() == before
    restore(*command, "old").refused(2, "--overwrite")
    assert Path("old").read_text() == "mine"
    assert restore(*command, "old", "--overwrite").status == 0
    assert "out" in Path("old").read_text()


@pytest.mark.parametrize(
    "twice",
    [
        "--border 1 --border 2",
        "--csv a --csv=b",
        "--round --no-round",
        "--input x --input y",
        "--protocol rgb --protocol rain",
        "--device cpu --device cpu",
    ],
)
def test_an_option_given_twice_is_refused(restore, twice):
    restore("bench", "denoise", "set", *twice.split()).refused(2, twice.split()[0], "2 times")


def test_a_failed_pairing_gives_the_command_that_works(restore):
    pairs("my set", ("before", "after"))
    ran = restore("bench", "derain", "my set", "--restored", "out", "--no-round", "--json")
    assert ran.status == 2
    (record,) = restore(*shlex.split(ran.err.split("use: restore")[1])).records
    assert record["protocol"]["rounded"] is False
    assert record["mean"]["psnr"] > record["mean"]["input_psnr"] + 10


def test_results_of_several_sets_are_kept_apart(restore):
    pairs("one"), pairs("two")
    command = ["bench", "denoise", "one", "two", "--json", "--restored"]
    restore(*command, "out").refused(2, "{dataset}")
    records = restore(*command, "{dataset}/target").records
    assert [record["mean"]["psnr"] for record in records] == [100, 100]


def test_align_scores_at_the_best_shift(restore):
    pairs()
    for name in "ab":
        write(f"out/{name}.png", np.roll(photo(), (-7, 13), (0, 1)))
    command = ["bench", "deblur", "set", "--restored", "out", "--json"]
    assert restore(*command).records[0]["mean"]["psnr"] < 15
    assert restore(*command, "--align").records[0]["mean"]["psnr"] == 100
    ramp = np.tile(np.arange(64, dtype=np.float32) ** 2 / 4096, (64, 1))[..., None]
    between = ramp[:, :-1] * 0.75 + ramp[:, 1:] * 0.25
    assert metrics.psnr(*metrics.aligned(ramp[:, :-1], between, reach=4)) == 100


def test_uformers_gopro_ssim_has_a_range_of_2(restore):
    pairs()
    flags = ["--restored", "out", "--protocol", "uformer-gopro", "--json"]
    a, b = noisy(photo(), 5) / 255, photo() / 255
    assert restore("bench", "deblur", "set", *flags).records[0]["mean"]["ssim"] == pytest.approx(
        structural_similarity(a, b, data_range=2, channel_axis=2), abs=1e-4
    )


def test_sidd_blocks_and_results_in_mat_files(restore):
    clean = np.broadcast_to(photo(), (1, 2, 64, 96, 3))
    results = np.float32(clean / 255 + 0.01)
    for name, array in zip([*datasets.SIDD, "I.mat"], [noisy(clean), clean, results], strict=True):
        savemat(name, {"blocks": array})
    command = ["bench", "denoise", ".", "--restored", "I.mat", "--protocol", "sidd"]
    (record,) = restore(*command, "--json").records
    assert (len(record["images"]), record["mean"]["psnr"]) == (2, pytest.approx(40, abs=1e-3))
    for name in ("I.mat", datasets.SIDD[0]):
        restore(*command, "--csv", name, "--overwrite").refused(2, "is the input")


def test_floats_of_another_range_are_not_scored(restore):
    write("set/input/a.tif", np.float32(photo()[..., 0])), write("set/target/a.png", photo())
    restore("bench", "denoise", "set", "--restored", "set/target").refused(1, "white at 1")


def test_label_numbering_is_never_assumed(restore):
    street()
    command = ["bench", "segment", "CamVid", "--input", "test", "--target", "testannot"]
    for scored in (["-m", "lite"], ["--restored", "out"]):
        restore(*command, *scored).refused(2, "classes.txt", "--classes", "--protocol")
    Path("list").write_text("sky\nroad\nvoid")
    command += ["--restored", "out", "--classes", "list"]
    assert restore(*command, "--json").records[0]["mean"]["pixel_accuracy"] == 75
    restore(*command, "--protocol", "ade20k").refused(2, "does not number")
    restore(*command, "--csv", "list", "--overwrite").refused(2, "is the input")


def test_masks_get_every_report(restore):
    street()
    Path("CamVid/classes.txt").write_text("0 <i>sky\n1 road\n2 void")
    sides = ["--input", "CamVid/test", "--target", "CamVid/testannot", "--restored", "out"]
    ran = restore("bench", "segment", *sides, "--html", "r.html", "--markdown", "-")
    assert ran.out.splitlines()[2] == "| out | **58.33** / **75.00** |"
    page = Path("r.html").read_text()
    assert (page.count("data:image/png"), "<i>" in page, "&lt;i&gt;sky" in page) == (4, False, True)
