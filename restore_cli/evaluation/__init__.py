"""Benchmarks of pictures and masks: metrics, protocols and reports."""
