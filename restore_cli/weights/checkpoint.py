"""Weights file <-> network. Files are read as safetensors or as tensors-only pickles."""

import json
import pickle
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from restore_cli import models
from restore_cli.errors import CheckpointError, reason
from restore_cli.models.base import Network
from restore_cli.weights import foreign, pickles, store

FORMAT_VERSION = 1
LARGEST_COPIED = 1_000_000_000
SETTINGS_KEY = "restore"
WRAPPERS = ("params_ema", "params", "state_dict", "model_state_dict", "model", "net")
PREFIXES = ("module.", "generator.", "_orig_mod.", "model.", "net_g.")
OTHER_NETWORKS = {
    "decode_head.": "a segmentation network other than SETR",
    "intro.weight": "NAFNet",
    "residual_group": "SwinIR or a relative",
    "rdb1.": "ESRGAN",
    "m_head.": "DRUNet or SCUNet",
    "layer1.0.conv1": "a ResNet",
    "cls_token": "a vision transformer",
    "lora_": "a LoRA adapter",
    "diffusion_model": "a diffusion model",
}

State = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    arch: str
    config: Mapping[str, Any]
    about: Mapping[str, Any] = field(default_factory=dict)
    """For a file from `restore train`: its task, recipe and validation score."""


def encode(checkpoint: Checkpoint) -> bytes:
    settings = {
        "format": FORMAT_VERSION,
        "arch": checkpoint.arch,
        "config": checkpoint.config,
        "about": checkpoint.about,
    }
    state = {key: t.cpu().contiguous() for key, t in checkpoint.network.state_dict().items()}
    return safetensors.torch.save(state, {SETTINGS_KEY: json.dumps(settings)})


def load(
    path: Path,
    arch: str | None = None,
    config: Mapping[str, Any] | None = None,
    *,
    mapped: bool = False,
) -> Checkpoint:
    """Load strictly. What the caller does not say comes from the file's settings or its keys.

    Windows cannot replace a memory-mapped file, so the tensors are copied out of it, unless it is
    huge or may stay `mapped`.
    """
    spelled, settings, class_names = _read(path)
    state = _without_prefixes(spelled)
    if settings.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise CheckpointError(f"{path} was written by a newer version of restore; upgrade it.")
    try:
        own = (settings["arch"], settings["config"]) if settings else _recognise(state)
        found, found_config = own or (foreign.ARCH, {})
        other = None if own else _foreign(spelled, state, path)
        if arch and arch != found:
            raise CheckpointError(f"{path} holds a {found} network, not {arch}.")
        if other:
            return Checkpoint(other, found, {})
        if class_names and len(class_names) == found_config.get("classes"):
            found_config["classes"] = class_names
        config = {**found_config, **(config or {})}
        if not settings:
            state = models.rename_keys(found, state, config)
        with torch.device("meta"):  # skips the initialisation of weights about to be replaced
            network = models.build(found, config)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise CheckpointError(
            f"{path} is an incomplete or altered network ({reason(error)})."
        ) from error
    _check_fit(state, network.state_dict(), f"{path} looks like {found}, but")
    copy = not mapped and (bool(settings) or path.stat().st_size < LARGEST_COPIED)
    state = {
        key: t.to(torch.float32 if t.is_floating_point() else t.dtype, copy=copy)
        for key, t in state.items()
    }
    network.load_state_dict(state, assign=True)
    return Checkpoint(network, found, config, settings.get("about", {}))


def _read(path: Path) -> tuple[State, dict[str, Any], list[str]]:
    """The tensors, our own settings, and the class names that mmsegmentation records."""
    try:
        if store.container(path) == "safetensors":
            with safetensors.safe_open(path, "pt") as tensors:
                settings = json.loads((tensors.metadata() or {}).get(SETTINGS_KEY, "{}"))
                return _unwrap(safetensors.torch.load_file(path), path), settings, []
        content = pickles.load(path)
        return _unwrap(content, path), {}, _class_names(content)
    except CheckpointError:
        raise
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise CheckpointError(
                f"{path} is in torch's format from before 1.6, which torch {torch.__version__} "
                "refuses as unsafe. Save it anew with torch 2.14 or older."
            ) from error
        raise CheckpointError(
            f"{path} holds pickled objects besides tensors, and loading them could run code. "
            "Save its state dict alone."
        ) from error
    except Exception as error:  # torch reports a damaged archive in half a dozen ways
        raise CheckpointError(f"Cannot read {path}: {reason(error).split('. ')[0]}.") from error


def _class_names(content: Any) -> list[str]:
    match content:
        case {"meta": {"CLASSES": [*names]} | {"dataset_meta": {"classes": [*names]}}}:
            return [str(name).strip() for name in names]
    return []


def _unwrap(content: Any, path: Path) -> State:
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in WRAPPERS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    items = content.items() if isinstance(content, Mapping) else ()
    state = {str(key): value for key, value in items if isinstance(value, Tensor)}
    if not state:
        raise CheckpointError(f"{path} holds no state dict, bare or under {', '.join(WRAPPERS)}.")
    return state


def _without_prefixes(state: State) -> State:
    while prefix := next((p for p in PREFIXES if any(key.startswith(p) for key in state)), None):
        state = {key.removeprefix(prefix): t for key, t in state.items() if key.startswith(prefix)}
    return state


def _recognise(state: State) -> tuple[str, dict[str, Any]] | None:
    shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
    for name, module in models.architectures():
        if hasattr(module, "recognise") and (config := module.recognise(shapes)):
            return name, config
    return None


def _foreign(spelled: State, state: State, path: Path) -> Network:
    if foreign.is_installed() and (network := foreign.recognise([spelled, state], path)):
        return network
    others = (
        "spandrel does not know it either"
        if foreign.is_installed()
        else f"For other restoration networks: {foreign.INSTALL}"
    )
    guesses = (name for mark, name in OTHER_NETWORKS.items() if any(mark in key for key in state))
    parts = Counter(key.split(".")[0] for key in state).most_common(3)
    seems = next(guesses, f"a network with parts named {', '.join(part for part, _ in parts)}")
    raise CheckpointError(
        f"{path} seems to be {seems} ({len(state)} tensors), "
        f"not Restormer, Uformer, MB-TaylorFormer, SETR or a file from 'restore train'. {others}."
    )


def _check_fit(state: State, wanted: State, lead: str) -> None:
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [k for k in wanted if k in state and state[k].shape != wanted[k].shape],
    }
    for what, keys in problems.items():
        if keys:
            raise CheckpointError(f"{lead} has {len(keys)} tensors {what}, such as {keys[0]}.")
