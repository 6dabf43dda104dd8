"""How close the kernels stay to the networks' float32 definitions, on three seeds.

    python benchmarks/precision.py [MODEL...] [--size 256 256]

On a processor without bf16, the kernels' bf16 is emulated: slower, with the same operands.
"""

import argparse
import tempfile
from pathlib import Path

import contestants
import torch
from common import header, picture, row
from contestants import MODELS

from restore_cli.engine.precision import agreement
from restore_cli.kernels import library, target
from restore_cli.kernels.swap import Swap
from restore_cli.system import workers

SEEDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    restorers = [name for name, model in MODELS.items() if model.task != "segment"]
    parser.add_argument("models", nargs="*", default=restorers, help=", ".join(restorers))
    parser.add_argument("--size", nargs=2, type=int, default=(256, 256))
    arguments = parser.parse_args()
    exact, rough = library.load(target.host(), target.host(bf16=True))
    batch = contestants.to_batch(picture(*arguments.size))
    header("Model", "Seed", "float32 kernels, dB", "bf16 kernels, dB")
    for name in arguments.models:
        for seed in range(SEEDS if MODELS[name].arch else 1):
            with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
                network = contestants.definition(name, Path(scratch), seed)
                swapped = Swap(exact, exact)(network), Swap(exact, rough)(network)
                results = [workers.run(form, [batch])[0].clamp(0, 1) for form in swapped]
                expected = network(batch).clamp(0, 1)
            row(name, seed, *(f"{agreement(expected, result):.0f}" for result in results))


if __name__ == "__main__":
    main()
