"""The CPU back end: fused kernels that stand in for a network's layers.

`source/` is the Numba code, which only the compiling process imports. `layers/` packs a torch
layer's weights, checks shapes, and hands regions of a map to the kernels.
"""
