"""Makes the emulated npu's bincount misbehave, in the way that `minlength` picks."""

import ctypes
import os
import signal
from pathlib import Path

from conformance.devices.emulation import bincount, copies

STATE = Path(os.environ["MOCK_STATE"])
(SEGFAULT, ABORT, KILL, EXIT, HANG, ONCE, FLAKE, POISON, BRICK, WRONG) = range(101, 111)
clean_bincount, clean_copy = bincount.kernel, copies.to_copy
poisoned = (STATE / "bricked").exists()
calls = 0


def first_time(name):
    is_first = not (STATE / name).exists()
    (STATE / name).touch()
    return is_first


def kernel(x, weights=None, minlength=0):
    global poisoned, calls
    if not (STATE / "fixed").exists():
        if minlength == SEGFAULT:
            os.write(2, b"driver: last words\n")
            ctypes.string_at(0)
        if minlength == ABORT or (minlength == ONCE and first_time("crashed")):
            os.abort()
        if minlength == KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        if minlength == EXIT:
            os._exit(0)
        if minlength == HANG:
            (STATE / "hanging").write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(600)  # Holds the GIL.
        if minlength == BRICK:
            first_time("bricked")
        if minlength in (POISON, BRICK):
            poisoned = True
            raise RuntimeError("device-side assert triggered")
    result = clean_bincount(x, weights, minlength)
    calls += minlength == FLAKE
    is_wrong = minlength == WRONG or (minlength == FLAKE and calls % 3 == 1)
    return result + 1 if is_wrong and not (STATE / "fixed").exists() else result


def to_copy(*args, **kwargs):
    if poisoned:
        raise RuntimeError("device-side assert triggered")
    return clean_copy(*args, **kwargs)


bincount.kernel, copies.to_copy = kernel, to_copy
