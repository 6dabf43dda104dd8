"""One picture through its steps."""
