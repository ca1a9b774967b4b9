"""Loads the plugin on demand."""
