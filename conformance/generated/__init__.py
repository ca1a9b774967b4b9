"""Short programs, drawn at random for `--suite=programs`: drawing, judging and shrinking them."""
