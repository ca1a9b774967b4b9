"""An audit puts this folder on `PYTHONPATH`, so that each Python process joins it at its start."""
