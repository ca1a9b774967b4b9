"""A call with named arguments, the ways to vary it, and what it should give."""
