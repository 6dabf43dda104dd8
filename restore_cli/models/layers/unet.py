"""The U-Net of Restormer and MB-TaylorFormer."""

import torch
from torch import Tensor

from restore_cli.models.base import Network

LEVELS = ("encoder_level1", "encoder_level2", "encoder_level3", "latent")


class UNet(Network):
    """Four levels. A subclass supplies the layers under the published names used here."""

    def layer(self, name: str, x: Tensor) -> Tensor:
        return self.get_submodule(name)(x)

    def stage(self, name: str, x: Tensor) -> Tensor:
        return self.layer(name, x)

    def features(self, x: Tensor) -> Tensor:
        skips = []
        for level in (1, 2, 3):
            skips.append(self.stage(f"encoder_level{level}", x))
            x = self.layer(f"down{level}_{level + 1}", skips[-1])
        x = self.stage("latent", x)
        for level in (3, 2, 1):
            x = torch.cat([self.layer(f"up{level + 1}_{level}", x), skips.pop()], 1)
            if level > 1:
                x = self.layer(f"reduce_chan_level{level}", x)
            x = self.stage(f"decoder_level{level}", x)
        return self.stage("refinement", x)

    def residual(self, x: Tensor) -> Tensor:
        return self.layer("output", self.features(self.layer("patch_embed", x)))
