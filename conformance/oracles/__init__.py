"""What is correct: each oracle maps a call to the set of its acceptable results.

They compute with numpy and never with torch's kernels, since the CPU has bugs of its own.
"""
