"""The built-in networks. `lite` itself is the U-Net that the others build on."""

from restore_cli.models.lite.unet import Lite

build = Lite
