"""Judges one ATen call whose results a test has changed. The CPU stands in for a device."""

from dataclasses import replace

from conformance.declarations import Declarations
from conformance.devices import torch_private
from conformance.devices.torch_private import tensors_in
from conformance.engine.judge import judge_pieces
from conformance.engine.live import download, downloaded
from conformance.ops.table import writable_names
from conformance.oracles.kernel import pieces_of
from conformance.oracles.kernel.snapshot import Snapshot
from conformance.program import helpers


def snapshot_of(op, *args, **kwargs):
    arguments = torch_private.by_name(op, args, kwargs)
    before = downloaded(arguments)
    leaves = helpers.leaves_of(op(*args, **kwargs))
    written = {id(each) for name in writable_names(op) for each in tensors_in(arguments.get(name))}
    results = [
        None if x is None or id(x) in written else download(*helpers.results_in(x)) for x in leaves
    ]
    return Snapshot(op, before, downloaded(arguments), results)


def judged(snapshot):
    return judge_pieces(pieces_of(snapshot, {}), Declarations())


def verdict(snapshot, key=None, bend=None):
    """Says "right" or "wrong", with `bend` applied to the output of that position or name."""
    if isinstance(key, int):
        results = [bend(t.clone()) if at == key else t for at, t in enumerate(snapshot.results)]
        snapshot = replace(snapshot, results=results)
    elif key:
        snapshot = replace(snapshot, after={**snapshot.after, key: bend(snapshot.after[key])})
    judgement = judged(snapshot)
    return "wrong" if judgement.difference else "unjudged" if judgement.unjudged else "right"
