"""Every op of PyTorch's own OpInfo database, with that database's samples."""
