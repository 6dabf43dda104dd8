"""Stand-ins for torch layers. Each takes and returns float32, as the layer does in inference."""
