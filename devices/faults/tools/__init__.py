"""What faults are written with. It holds no fault."""
