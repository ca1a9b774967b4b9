"""Graphcore IPUs, emulated as a graph device."""
