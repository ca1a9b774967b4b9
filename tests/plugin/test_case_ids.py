"""Vendors' baselines name cases, so a released id must stay."""

from pathlib import Path

from conformance.gate.inventory import unpack

RELEASED = Path(__file__).parents[1] / "samples" / "case-ids.txt"


def test_every_released_id_is_still_a_case(project):
    everything = "--device=cuda --emulate=always --suite=all --level=exhaustive"
    ran = project.pytest("-p", "case_ids", *everything.split(), "--co", "-qq", "-n0")
    assert ran.status == 0, ran.output
    released, now = (
        set(unpack(path.read_text().splitlines()))
        for path in (RELEASED, project.root / "case-ids.txt")
    )
    assert released
    assert sorted(released - now) == []
    assert [name for name in now if "#" in name] == [], "two tests of a suite share a name"
