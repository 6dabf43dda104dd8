import errno
import os
import signal
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import noisy, photo, pixels_of, spawn, visible_files, write

import restore_cli
from restore_cli import images

posix_only = pytest.mark.skipif(os.name != "posix", reason="uses signals or symbolic links")


def statuses(ran):
    return {record["input"].replace(os.sep, "/"): record["status"] for record in ran.records}


def test_a_tree_is_mirrored_and_a_bad_file_stops_nothing(restore):
    write("in/a.png"), write("in/deep/er/b.JPG"), write("in/.hidden/c.png")
    Path("in/notes.txt").write_text("x")
    Path("in/broken.png").write_text("x")
    ran = restore("denoise", "in/", "--json")
    assert ran.status == 1
    assert statuses(ran) == {"in/a.png": "ok", "in/broken.png": "failed", "in/deep/er/b.JPG": "ok"}
    assert {"input", "output", "status", "model", "seconds", "error"} <= ran.records[0].keys()
    assert visible_files("in_denoised") == ["a.png", "deep/er/b.JPG"]


def test_several_inputs_keep_their_names(restore):
    write("x/a.png"), write("y/a.png"), write("z/b.png")
    ran = restore("denoise", "x", "y", "z/b.png", "z/../z/b.png", "-o", "out")
    assert ran.err.strip().endswith(f": out{os.sep}")
    assert visible_files("out") == ["b.png", "x/a.png", "y/a.png"]


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\0"])
def test_a_list_of_files(restore, separator):
    names = [write("x/a b.png"), write("y/a b.png")]
    Path("list").write_bytes(separator.join([*names, ""]).encode("utf-8-sig"))
    assert restore("denoise", "--files-from", "list", "-o", "out").status == 0
    assert visible_files("out") == names


def test_existing_outputs_need_a_decision(restore):
    write("in/a.png"), write("in/b.png"), write("out/b.png", photo())
    restore("denoise", "in", "-o", "out").refused(2, "--overwrite", "--skip-existing")
    assert visible_files("out") == ["b.png"]
    ran = restore("denoise", "in", "-o", "out", "--skip-existing", "--json")
    assert statuses(ran) == {"in/a.png": "ok", "in/b.png": "skipped"}
    assert np.array_equal(pixels_of("out/b.png"), photo())
    restore("denoise", "in", "-o", "out", "--overwrite")
    assert np.array_equal(pixels_of("out/b.png"), pixels_of("out/a.png"))


def test_two_inputs_never_share_an_output(restore):
    write("in/twin.png"), write("in/twin.jpg")
    restore("denoise", "in", "--format", "png").refused(2, "twin.jpg", "twin.png")
    assert not Path("in_denoised").exists()


def test_results_are_not_processed_again(restore):
    write("in/a.png")
    for _ in range(2):
        assert restore("denoise", "in", "-o", "in/out", "--overwrite").status == 0
    assert visible_files("in") == ["a.png", "out/a.png"]
    restore("denoise", write("b.png"))
    again = ("denoise", "b.png", "b_denoised.png")
    assert statuses(restore(*again, "--skip-existing", "--json")) == {"b.png": "skipped"}
    restore(*again, "--overwrite").refused(2, "is the input")


@posix_only
def test_links_neither_loop_nor_expose_the_input(restore):
    write("in/sub/a.png"), write("elsewhere/b.png")
    for link, target in {
        "sub/loop": "..",
        "up": "..",
        "alias": "sub",
        "far": "../elsewhere",
    }.items():
        os.symlink(target, f"in/{link}")
    restore("denoise", "in")
    assert visible_files("in_denoised") == ["far/b.png", "sub/a.png"]
    os.link("in/sub/a.png", "hard.png"), os.symlink("in/sub/a.png", "soft.png")
    for other_name in ("hard.png", "soft.png", "in/alias/a.png"):
        restore("denoise", "in/sub/a.png", "-o", other_name, "--overwrite").refused(
            2, "is the input"
        )


def test_dry_run_shows_the_plan(restore):
    ran = restore("derain", write("a.gif"), "--dry-run")
    assert (ran.status, ran.out) == (0, "a.gif -> a_derained.gif.png\n")
    assert visible_files() == ["a.gif"]


def test_a_full_disk_leaves_the_old_file(restore, monkeypatch):
    def fill(_, file, *__, **___):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(images, "encode", fill)
    write("b.png", photo())
    restore("denoise", write("a.png"), "-o", "b.png", "--overwrite").refused(1, "no space left")
    assert visible_files() == ["a.png", "b.png"]
    assert np.array_equal(pixels_of("b.png"), photo())


@posix_only
def test_outputs_get_ordinary_permissions(restore):
    restore("denoise", write("a.png"))
    assert stat.S_IMODE(os.stat("a_denoised.png").st_mode) == stat.S_IMODE(os.stat("a.png").st_mode)


def test_commands_chain_through_a_pipe():
    with open(write("a.png"), "rb") as source:
        first = spawn("denoise", "-", stdin=source, stderr=subprocess.DEVNULL)
        second = spawn("deblur", "-", stdin=first.stdout)
    encoded, _ = second.communicate()
    first.communicate()
    assert (first.returncode, second.returncode) == (0, 0)
    expected = restore_cli.load("deblur", "lite")(restore_cli.load("denoise")(noisy(photo())))
    assert np.abs(restore_cli.read(encoded).pixels - expected.astype(int)).max() <= 1


def busy_run(*flags):
    encoded = Path(write("in/0.png", noisy(photo(256, 256)))).read_bytes()
    for index in range(1, 40):
        Path(f"in/{index}.png").write_bytes(encoded)
    process = spawn("denoise", "in", "-o", "out", *flags)
    while not list(Path("out").glob("*.png")) and process.poll() is None:
        time.sleep(0.005)
    return process


@posix_only
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_stopped_run_leaves_whole_files_and_can_be_finished(restore, name, status):
    process = busy_run()
    process.send_signal(getattr(signal, name))
    _, errors = process.communicate()
    assert process.returncode == status
    assert b"Traceback" not in errors
    whole = [p for p in Path("out").iterdir() if name != "SIGKILL" or p.suffix == ".png"]
    assert all(pixels_of(path).shape == (256, 256, 3) for path in whole)
    ran = restore("denoise", "in", "-o", "out", "--skip-existing", "--json")
    assert list(statuses(ran).values()).count("skipped") == len(whole) < 40
    assert len(list(Path("out").glob("*.png"))) == 40


@posix_only
def test_a_closed_pipe_ends_the_run_quietly():
    process = busy_run("--json")
    process.stdout.close()
    assert process.stderr.read() == b""
    assert process.wait() == 1
    assert len(visible_files("out")) < 40
