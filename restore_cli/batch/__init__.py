"""Many files: which inputs, which outputs, and running them here or on Ray."""
