"""Runs a network on batches: device, precision, and what to do when either fails."""

from restore_cli.engine.devices import choose_device, choose_devices, is_out_of_memory
from restore_cli.engine.runner import Engine

__all__ = ["Engine", "choose_device", "choose_devices", "is_out_of_memory"]
