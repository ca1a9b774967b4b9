"""What a device is asked: a file or folder for each op, with no device named."""
