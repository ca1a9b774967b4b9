"""Defines the files that users keep: results, workloads and settings. None of them needs torch."""
