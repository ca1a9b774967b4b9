"""Decides whom a mismatch is against, explains it, and adds the checks up to a case."""
