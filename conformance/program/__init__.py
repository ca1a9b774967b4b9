"""A program as data: what it is, how a call becomes one, and how it is run and printed."""
