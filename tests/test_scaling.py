"""Shards, several devices, memory limits and Ray."""

import contextlib
import json
import os
import pickle
import shutil
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import (
    Scripted,
    noisy,
    photo,
    pixels_of,
    restorer_for,
    spawn,
    tiny,
    visible_files,
    write,
)

import restore_cli
from restore_cli.batch import cluster, local
from restore_cli.batch.jobs import Job, Settings, Step
from restore_cli.batch.processor import Processor
from restore_cli.engine import transfers
from restore_cli.system import machine
from restore_cli.system.atomic import Gate


def folder(count, size=(16, 16)):
    return [write(f"in/{index % 3}/{index}.png", noisy(photo(*size))) for index in range(count)]


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_a_folder_once(restore, first):
    names = folder(20)
    runs = [restore("denoise", "in", "--shard", f"{first + i}/3", "--json") for i in range(3)]
    assert [ran.status for ran in runs] == [0, 0, 0]
    assert sorted(record["input"] for ran in runs for record in ran.records) == sorted(names)
    assert len(visible_files("in_denoised")) == 20


def test_a_shard_keeps_its_files_when_the_folder_moves_or_grows(restore):
    def shard(root):
        ran = restore("denoise", root, "--shard", "1/2", "--dry-run", "--json")
        return {os.path.relpath(record["input"], root) for record in ran.records}

    folder(20)
    before = shard("in")
    shutil.move("in", "elsewhere")
    write("elsewhere/0/00.png")
    assert 0 < len(before) < 20
    assert shard("elsewhere") - {os.path.join("0", "00.png")} == before


def test_a_clash_between_shards_is_refused(restore):
    write("in/a.png"), write("in/a.jpg")
    for part in (1, 2):
        ran = restore("denoise", "in", "--format", "png", "--shard", f"{part}/2")
        ran.refused(2, "would both be written")


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--shard", "3/2", "I at most N"),
        ("--max-memory", "lots", "such as"),
        ("--max-memory", "5M", "too low"),
        ("--device", "cpu,cuda:99", "not available"),
    ],
)
def test_wrong_options(restore, option, value, words):
    restore("denoise", write("a.png"), option, value).refused(2, words)


def test_devices_share_a_folder():
    jobs = [Job(name, f"out/{index}.png") for index, name in enumerate(folder(12, (200, 200)))]
    seen = [[], []]

    def processor(calls):
        def slow(x):
            calls.append(torch.rand(600, 600).matrix_power(4).sum())
            return x * 0

        return Processor([restorer_for(Scripted(slow))], Settings((Step("denoise"),)))

    outcomes = list(local.run([*map(processor, seen)], jobs, Gate()))
    assert [(outcome.job, outcome.status) for outcome in outcomes] == [(j, "ok") for j in jobs]
    assert all(seen) and sum(map(len, seen)) == 12


def test_a_memory_limit_shrinks_tiles_and_refuses_what_cannot_fit():
    picture = restore_cli.Picture(photo(500, 700))
    assert restore_cli.load("denoise").restore(picture).tiles == 1
    tight = restore_cli.load("denoise", max_memory=machine.used_memory() + 60_000_000)
    assert tight.restore(picture).tiles > 1
    with pytest.raises(restore_cli.ImageError, match="more than the memory limit"):
        tight(np.zeros((4000, 4000, 3), np.uint8))


def test_tf32_stays_off_until_the_last_gpu_is_done():
    convolutions = torch.backends.cudnn.conv
    convolutions.fp32_precision = "tf32"
    first, second = transfers.exact_convolutions(), transfers.exact_convolutions()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert convolutions.fp32_precision == "ieee"
    second.__exit__(None, None, None)
    assert convolutions.fp32_precision == "tf32"


ONLY_LOOPBACK = """
import os, sys

def guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        place = arguments[1] if event == "socket.connect" else arguments
        if isinstance(place, tuple) and place[0] not in (None, "127.0.0.1", "::1", "localhost"):
            print(place[0], file=open(os.environ["STRAYS"], "a"))
            raise OSError("not loopback")

sys.addaudithook(guard)
"""


def is_working(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "ray::_work" in " ".join(process.cmdline())


def test_ray_survives_a_killed_worker_and_keeps_to_this_machine(monkeypatch):
    pytest.importorskip("ray")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(ONLY_LOOPBACK)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("site"), prepend=os.pathsep)
    monkeypatch.setenv("STRAYS", os.path.abspath("strays"))
    names = folder(12, (600, 600))
    Path("in/bad.png").write_text("no picture")
    process = spawn("denoise", "in", "-o", "out", "--ray", "local", "--json", text=True)
    lines = [process.stdout.readline() for _ in range(3)]
    family = psutil.Process(process.pid).children(recursive=True)
    while not (busy := [child for child in family if is_working(child)]):
        assert process.poll() is None
    busy[0].kill()
    records = [json.loads(line) for line in [*lines, *process.stdout]]
    assert process.wait() == 1
    assert [record["status"] for record in records] == ["failed"] + ["ok"] * 12
    assert sorted(record["input"] for record in records[1:]) == sorted(names)
    whole = [name for name in visible_files("out") if not name.endswith(".part")]
    assert whole == sorted(name.removeprefix("in/") for name in names)
    assert len(visible_files("out")) <= len(whole) + 1  # the worker may have died while writing
    assert not os.path.exists("strays"), Path("strays").read_text()
    here = restore_cli.load("denoise")(names[-1]).pixels
    assert np.abs(pixels_of(names[-1].replace("in/", "out/")) - here.astype(int)).max() <= 1


def test_an_unreachable_cluster(restore):
    pytest.importorskip("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        restore("denoise", write("a.png"), "--ray", address).refused(1, "Cannot reach", address)


def test_a_running_clusters_workers_get_our_environment(monkeypatch):
    torch.save(tiny("uformer").state_dict(), "w.pth")
    Path(".catalog.toml").write_text('[[model]]\ntask = "derain"\nname = "ours"\nfile = "w.pth"')
    names = ("RESTORE_CACHE", "RESTORE_CATALOG", "RESTORE_OFFLINE")
    ours, job = [os.environ[name] for name in names], Job(write("a.png"), "b.png")
    shell = pickle.loads(pickle.dumps(cluster.Shell.here()))
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.chdir(os.sep)
    monkeypatch.setattr(cluster, "_processor", None)
    settings = Settings((Step("derain", "ours"),))
    for _ in range(2):  # as when a worker dies between writing and answering
        assert cluster._work(shell, settings, "cpu", job).status == "ok"
    assert [os.environ[name] for name in names] == ours
