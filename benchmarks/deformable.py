"""Times MB-TaylorFormer's deformable layer, 48 channels at 256x256, beside torchvision's."""

import timeit

import torch
from common import header, row
from restore_cli.models.cells import map_cells
from restore_cli.models.deformable import deformable_depthwise
from torchvision.ops import deform_conv2d

from restore_cli.system import machine, workers

SIDE = 256


def main() -> None:
    torch.manual_seed(0)
    machine.keep_freed_memory()
    x, offsets = (torch.randn(1, channels, SIDE, SIDE) for channels in (48, 18))
    weight = torch.randn(48, 1, 3, 3) / 9
    maps = [t.contiguous(memory_format=torch.channels_last) for t in (x, offsets)]

    def layer(_: int) -> torch.Tensor:
        return map_cells(lambda *m: deformable_depthwise(*m, weight, 3), *maps, halo=4, side=128)

    runs = {
        "ours": lambda: workers.run(layer, [0])[0],
        "torchvision": lambda: deform_conv2d(x, offsets.clamp(-3, 3), weight, padding=1),
    }
    header("Layer", "s/MP")
    with torch.no_grad():
        torch.testing.assert_close(*(run() for run in runs.values()), atol=1e-3, rtol=0)
        for name, run in runs.items():
            row(name, f"{min(timeit.repeat(run, number=1)) / SIDE**2 * 1e6:.2f}")


if __name__ == "__main__":
    main()
