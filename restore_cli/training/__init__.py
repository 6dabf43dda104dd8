"""Training: recipes, samples and the loop."""
