"""Run with an emulator's name, it prints what each trigger gives without and with its fault."""

import importlib
import json
import os
import resource
import signal
import sys

import torch
from triggers import TRIGGERS
from triggers.tools import RAISES

from conformance.devices.faults import FAULTS


def outcome(trigger):
    try:
        result = trigger()
    except (RuntimeError, IndexError):
        return RAISES
    if isinstance(result, torch.dtype):
        return str(result)
    return result.tolist() if isinstance(result, torch.Tensor) else result


def cause_of_death(trigger):
    child = os.fork()
    if child == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            trigger()
        finally:
            os._exit(0)
    _, status = os.waitpid(child, 0)
    return signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "survives"


def main(name):
    emulator = importlib.import_module(f"conformance.devices.{name}.emulator")
    torch.set_num_threads(1)  # A forked child cannot use its parent's thread pool.
    outcomes = {}
    for fault, (trigger, _, wrong) in TRIGGERS.items():
        if name in FAULTS[fault].devices:
            emulator.install()
            clean = outcome(trigger)
            emulator.install([fault])
            kills = wrong in ("SIGABRT", "SIGSEGV")
            outcomes[fault] = [clean, (cause_of_death if kills else outcome)(trigger)]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1])
