"""Classes, and the result of segmenting."""
