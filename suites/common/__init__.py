"""What the suites beyond the core share. It holds no tests."""
