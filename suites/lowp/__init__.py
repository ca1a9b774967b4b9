"""Low-precision products, quantizers and casts."""
