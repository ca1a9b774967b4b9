"""Why there is no adapter for a real IPU."""


def find_stack() -> tuple[bool, str]:
    return False, "PopTorch needs torch 2.0.1, which is older than the harness supports"
