"""The check: puts one call through its variations, judges each, and explains what failed."""
