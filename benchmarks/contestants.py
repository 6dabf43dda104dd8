"""The models of the speed table, and each way of running them."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import restore_cli
from restore_cli import models, tasks
from restore_cli.engine import devices
from restore_cli.weights import checkpoint, loading

Run = Callable[[np.ndarray], np.ndarray]


class Model(NamedTuple):
    task: str
    arch: str | None = None
    """Of a large network, which is timed on default-initialised weights."""
    config: dict | None = None
    in_spandrel: bool = False


MODELS = {
    "denoise-lite": Model("denoise"),
    "derain-lite": Model("derain"),
    "dehaze-lite": Model("dehaze"),
    "deblur-lite": Model("deblur"),
    "segment-lite": Model("segment"),
    "restormer": Model("denoise", "restormer", {"norm_bias": False}, in_spandrel=True),
    "uformer": Model("denoise", "uformer", {}, in_spandrel=True),
    "taylorformer": Model("denoise", "mb_taylorformer", {}),
    "setr": Model("segment", "setr", {"decoder": "naive"}),
}


def weights(name: str, folder: Path, seed: int = 0) -> Path | None:
    """A file in the published layout where spandrel has to read it too."""
    _, arch, config, in_spandrel = MODELS[name]
    path = folder / f"{name}-{seed}.{'pth' if in_spandrel else 'safetensors'}"
    if arch and not path.exists():
        torch.manual_seed(seed)
        network = models.build(arch, config)
        if in_spandrel:
            torch.save(network.state_dict(), path)
        else:
            path.write_bytes(checkpoint.encode(checkpoint.Checkpoint(network, arch, config)))
    return path if arch else None


def load(name: str, folder: Path, seed: int = 0, **options: str):
    path = weights(name, folder, seed)
    return restore_cli.load(MODELS[name].task, None if path else "lite", weights=path, **options)


def definition(name: str, folder: Path, seed: int = 0) -> torch.nn.Module:
    """Our network in plain torch."""
    path = weights(name, folder, seed)
    task = tasks.find(MODELS[name].task)
    found = loading.find(
        task, None if path else "lite", path, restore_cli.Listener(), offline=False
    )
    return found.network.eval().requires_grad_(False)


def flops(network: torch.nn.Module, height: int, width: int) -> int:
    """Of the convolutions and matrix products, computed directly. Spoils the network."""
    network.to("meta")
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        network(torch.empty(1, 3, height, width, device="meta"))
    return counter.get_total_flops()


def to_batch(pixels: np.ndarray) -> torch.Tensor:
    return (torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).contiguous()


def to_pixels(batch: np.ndarray | torch.Tensor) -> np.ndarray:
    """A picture, or for logits their argmax."""
    values = np.asarray(batch)[0]
    if len(values) > 3:
        return values.argmax(0).astype(np.uint8)
    return (values.transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8)


def plain_network(name: str, folder: Path) -> tuple[torch.nn.Module, int]:
    """The authors' network from spandrel, or else ours; and the side its squares are padded to."""
    if not MODELS[name].in_spandrel:
        return definition(name, folder).to(memory_format=torch.channels_last), 0
    import spandrel
    import spandrel_extra_arches

    spandrel_extra_arches.install()
    described = spandrel.ModelLoader().load_from_file(weights(name, folder)).eval()
    return described.model, 128 * described.size_requirements.square


def precision(contestant: str, device: str) -> str:
    """What a peer computes in."""
    if contestant == "nl-means":
        return "8-bit"
    has_bf16 = "bf16" in devices.native_precisions(devices.choose_device(device))
    return "bf16" if has_bf16 and contestant in ("compiled", "openvino") else "fp32"


def prepare(name: str, contestant: str, folder: Path, device: str) -> Run:
    if contestant == "ours":
        model = load(name, folder, device=device)
        return lambda pixels: getattr(result := model(pixels), "labels", result)
    if contestant == "nl-means":
        return lambda pixels: cv2.fastNlMeansDenoisingColored(pixels, None, 10, 10, 7, 21)
    network, square = plain_network(name, folder)
    forward = {"eager": _eager, "compiled": _compiled}.get(contestant)
    call = (
        forward(network, devices.choose_device(device))
        if forward
        else _exported(network, contestant, folder / name)
    )

    def run(pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        batch = to_batch(pixels)
        if square:
            side = -(-max(height, width) // square) * square
            batch = torch.nn.functional.pad(batch, (0, side - width, 0, side - height))
        with torch.no_grad():
            return to_pixels(call(batch))[:height, :width]

    return run


def _eager(network: torch.nn.Module, device: torch.device) -> Callable:
    network.to(device)
    return lambda batch: network(batch.to(device)).cpu()


def _compiled(network: torch.nn.Module, device: torch.device) -> Callable:
    """With frozen weights, and in bf16 where that is native."""
    network.to(device)
    compiled = torch.compile(network, dynamic=False, options={"freezing": True})
    has_bf16 = precision("compiled", str(device)) == "bf16"

    def call(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16):
            return compiled(batch.to(device)).float().cpu()

    return call


def _exported(network: torch.nn.Module, runtime: str, stem: Path) -> Callable:
    sessions = {}

    def start(batch: torch.Tensor) -> Callable:
        if not (path := Path("{}-{}x{}.onnx".format(stem, *batch.shape[2:]))).exists():
            torch.onnx.export(network, (batch,), path, dynamo=False, input_names=["x"])
        if runtime == "onnxruntime":
            import onnxruntime

            session = onnxruntime.InferenceSession(str(path))
            return lambda x: session.run(None, {"x": x})
        sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports its use
        import openvino

        return openvino.Core().compile_model(str(path), "CPU")

    def call(batch: torch.Tensor) -> np.ndarray:
        if batch.shape not in sessions:
            sessions[batch.shape] = start(batch)
        return sessions[batch.shape](batch.numpy())[0]

    return call
