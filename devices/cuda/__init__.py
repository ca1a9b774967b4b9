"""NVIDIA GPUs: real through a CUDA build of torch, or emulated."""
