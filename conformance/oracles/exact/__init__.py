"""The oracles of the core ops.

They compute with numpy and never with torch's kernels, since the CPU has bugs of its own.
"""
