"""What is correct. An oracle maps a program to the set of its acceptable results."""
