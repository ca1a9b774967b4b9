"""A stand-in for MegaBlocks, on the emulated GPU."""
