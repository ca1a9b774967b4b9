"""The runtime that makes an emulated chip a torch device, and the kernels that it runs.

Modules here call each other's steps as `module.step`, so that a fault can replace any of them.
"""
