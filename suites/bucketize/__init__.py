"""bucketize, and searchsorted, which shares its kernel."""
