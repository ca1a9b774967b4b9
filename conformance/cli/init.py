"""`conformance init` writes the files that a vendor's repository needs."""

import argparse
import json
import os
import re
from importlib import resources
from pathlib import Path

import tomli

from conformance.errors import SetupError
from conformance.files import explaining
from conformance.files.toml import TomlFile

BASELINE = "conformance-baseline.toml"
FILES = {
    "declarations.toml": Path("conformance-declarations.toml"),
    "workflow.yml": Path(".github/workflows/conformance.yml"),
}
PYPROJECT = Path("pyproject.toml")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", required=True, metavar="NAME", help="such as npu or cuda")
    parser.add_argument(
        "--device-import",
        action="append",
        default=[],
        metavar="MODULE[:FUNC]",
        help="what loads the device, if torch does not. Repeatable",
    )


def run(options: argparse.Namespace) -> int:
    device = options.device
    if not re.fullmatch(r"[A-Za-z][\w-]*(:\d+)?", device, re.ASCII):
        raise SetupError(f"{device!r} is not a device name, such as npu or cuda:1")
    for target in options.device_import:
        if not re.fullmatch(r"[\w.]+(:[\w.]+)?", target, re.ASCII):
            raise SetupError(f"bad --device-import={target}. Give MODULE or MODULE:FUNC.")
    name = device.partition(":")[0]
    files = FILES | ({"baseline-cuda.toml": Path(BASELINE)} if name == "cuda" else {})
    print(_add_settings(_template("settings.toml", device, options.device_import)))
    for template, path in files.items():
        if os.path.lexists(path):
            print(f"kept {path}, which exists")
        else:
            _append(path, _template(template, device, options.device_import))
            print(f"wrote {path}")
    print(
        "\nNext, on a machine with the device, record what fails today:\n"
        f"  pytest --device={device} --suite=all -n 2 --baseline={BASELINE} --update-baseline\n"
        "Then commit these files, and set two repository variables:\n"
        "  CONFORMANCE_ENVIRONMENT  a script that activates your torch and your vendor's toolkit\n"
        "  CONFORMANCE_SOURCE       the wheel, folder or git+https address of the harness"
    )
    return 0


def _template(name: str, device: str, imports: list[str]) -> str:
    text = (resources.files("conformance.cli") / "templates" / name).read_text(encoding="utf-8")
    setting = f"device-import = {json.dumps(imports or ['my_backend'])}"
    blanks = {
        "@DEVICE@": device,
        "@BASELINE@": BASELINE,
        "@IMPORT_SETTING@": setting if imports else f"# {setting}",
        "@IMPORT_OPTIONS@": "".join(f" --device-import={target}" for target in imports),
    }
    return re.sub(r"@[A-Z_]+@", lambda blank: blanks[blank[0]], text)


def _add_settings(settings: str) -> str:
    if not PYPROJECT.exists():
        _append(PYPROJECT, settings)
        return f"wrote {PYPROJECT}"
    file = TomlFile.read(PYPROJECT)
    tools = file.parse().get("tool")
    if isinstance(tools, dict) and "conformance" in tools:
        return f"kept {PYPROJECT}, which has [tool.conformance]"
    addition = ("\n" if file.text.endswith("\n") else "\n\n") + settings
    try:
        tomli.loads(PYPROJECT.read_bytes().decode("utf-8-sig") + addition)
    except ValueError as error:
        raise SetupError(f"cannot add [tool.conformance] to {PYPROJECT}: {error}") from None
    _append(PYPROJECT, addition)
    return f"added [tool.conformance] to {PYPROJECT}"


def _append(path: Path, text: str) -> None:
    with explaining("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
