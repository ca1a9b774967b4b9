"""The ways to vary a call, and which of them each check runs."""
