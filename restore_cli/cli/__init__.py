"""Arguments in, text out. The only user of typer and rich."""
