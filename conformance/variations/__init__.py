"""Varies a call, and chooses which variations each check runs."""
