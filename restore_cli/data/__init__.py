"""Data sets: finding pairs and masks, and synthetic damage."""
