"""The kernels, in Numba. Every argument is an integer, and arrays are addresses.

A name ending in `_row` is the distance in bytes from one pixel's values to the next one's. Maps
are float32 (height, columns, width). A kernel fills the rectangle from `top` to `bottom` and from
`left` to `right`, row by row, so that what lies between two layers never leaves the cache.
"""
