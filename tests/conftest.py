import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from skimage import data

from restore_cli import DownloadError, Listener, models
from restore_cli.api import Restorer
from restore_cli.cli.app import run
from restore_cli.engine import devices
from restore_cli.engine.backends import Kernels
from restore_cli.inference.restoring import Options
from restore_cli.models.base import Network
from restore_cli.settings import cache_folder
from restore_cli.weights import catalog, store
from restore_cli.weights.loading import Found

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

FILES = Path(__file__).parent / "files"
TINY = {
    "restormer": {"width": 8, "depths": [1, 1, 1, 1], "refinement": 1, "heads": [1, 1, 2, 2]},
    "uformer": {"width": 4, "depths": [2, 1, 1, 1, 2, 1, 1, 1, 2], "heads": [1] * 9},
    "mb_taylorformer": {"widths": [8, 16, 24, 32], "depths": [1] * 4, "branches": [2, 1, 1, 1]},
}


@pytest.fixture(scope="session")
def compiled_kernels():
    """Their folder in the user's own cache, where they outlast the test run."""
    Kernels(devices.kernel_precisions())
    return cache_folder() / "kernels"


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch, compiled_kernels):
    """Each test has its own folder, cache and catalogue, and no network."""
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache/kernels").symlink_to(compiled_kernels)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RESTORE_OFFLINE", "1")
    monkeypatch.setenv("RESTORE_CACHE", str(tmp_path / ".cache"))
    (tmp_path / ".catalog.toml").write_text("model = []")
    monkeypatch.setenv("RESTORE_CATALOG", str(tmp_path / ".catalog.toml"))


@pytest.fixture(scope="session")
def downloaded_encoder():
    """Looked for in the user's own cache, before `sandbox` hides that."""
    try:
        return store.fetch(catalog.find("segment", "dinov2-small"), Listener(), offline=True)
    except DownloadError:
        pytest.skip("needs the DINOv2 encoder: run 'restore models download segment/lite'")


@pytest.fixture
def encoder(downloaded_encoder, sandbox):
    path = catalog.find("segment", "dinov2-small").path
    path.parent.mkdir(parents=True)
    shutil.copyfile(downloaded_encoder, path)


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def refused(self, status, *words):
        """One line, holding these words."""
        assert (self.status, len(self.err.splitlines())) == (status, 1), self.err
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def restore(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return call


def spawn(*arguments, **options):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-m", "restore_cli", *map(str, arguments)]
    return subprocess.Popen(command, **pipes | options)


def visible_files(folder="."):
    found = (p.relative_to(folder) for p in Path(folder).rglob("*") if p.is_file())
    return sorted(p.as_posix() for p in found if not p.parts[0].startswith((".cache", ".catalog")))


def photo(height=64, width=96):
    return np.array(Image.fromarray(data.astronaut()).resize((width, height), Image.LANCZOS))


def noisy(pixels, sigma=25):
    noise = np.random.default_rng(0).normal(0, sigma, pixels.shape)
    return (pixels + noise).round().clip(0, 255).astype(np.uint8)


def write(name, pixels=None, **options):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    Image.fromarray(noisy(photo()) if pixels is None else pixels).save(name, **options)
    return name


def pixels_of(name):
    with Image.open(name) as image:
        return np.array(image)


def decibels(a, b, white=255):
    error = np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2)
    return 10 * np.log10(white**2 / max(error, 1e-12))


def tiny(arch, **config):
    torch.manual_seed(0)
    return models.build(arch, TINY[arch] | config)


class Scripted(Network):
    """A network whose residual is any function."""

    def __init__(self, function=torch.zeros_like):
        super().__init__()
        self.function = function
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def residual(self, x):
        return self.function(x)


def restorer_for(network, precision="fp32", **options):
    found = Found(network, Path(__file__))
    return Restorer("denoise", found, torch.device("cpu"), precision, Options(**options))
