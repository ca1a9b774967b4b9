"""Python as text: what a trial runs, and what a repro script is made of."""
