"""A program is data, which is built from a call, changed, run and printed."""
