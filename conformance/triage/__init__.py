"""Decides who is to blame for a failed trial, and explains the failure."""
