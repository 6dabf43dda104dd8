"""Checkpoints: fetching, verifying, loading and saving them."""
