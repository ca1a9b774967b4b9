"""These rules say what an op's results must obey where they cannot be compared with the CPU's.

A rule takes the results and the arguments by name, all on the CPU, and raises `Mismatch`. Its
message quotes no value, since those may be a customer's. Repro scripts hold its source.
"""
