"""What the environment decides: folders, and whether the network may be used."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    chosen = os.environ.get("RESTORE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("restore", False)


def user_catalog() -> Path | None:
    """The user's own catalogue, if there is one or one was asked for."""
    if chosen := os.environ.get("RESTORE_CATALOG"):
        return Path(chosen).expanduser()
    usual = platformdirs.user_config_path("restore", False) / "weights.toml"
    return usual if usual.exists() else None


def switch(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "yes", "on")


def offline() -> bool:
    return switch("RESTORE_OFFLINE") or switch("HF_HUB_OFFLINE")
