"""Work over many pictures. Jobs report through callbacks and never print."""
