import sys

from conformance.devices import probe


def test_a_module_that_states_no_version_has_that_of_its_package(tmp_path, monkeypatch):
    sources = {"torch_quiet": "", "torch_loud": "__version__ = '2+git'", "torch_loose": ""}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    for name in ("torch_quiet", "torch_loud"):
        (info := tmp_path / f"{name}-1.dev3.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name.replace('_', '-')}\nVersion: 1.dev3\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = probe.versions(*sources)
    for name in sources:
        del sys.modules[name]
    assert found == {"torch": found["torch"], "torch_quiet": "1.dev3", "torch_loud": "2+git"}
