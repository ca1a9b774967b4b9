import pytest

from conformance.declarations import Unsupported, load_declarations
from conformance.errors import SetupError
from conformance.files import TOML_SIZE_LIMIT
from conformance.gate import load_baseline

READERS = {"baseline-1.toml": load_baseline, "declarations.toml": load_declarations}


@pytest.fixture
def read_edited(samples, tmp_path):
    def read(name, old="", new="", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes((samples / name).read_text().replace(old, new).encode(encoding))
        return READERS[name](path)

    return read


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_read_as_clean_ones(read_edited, name, encoding):
    assert read_edited(name, "\n", "\r\n", encoding) == read_edited(name)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("baseline-1.toml", '"crash"', '"Crash "'),
        ("baseline-1.toml", '["value"]', '"VALUE"'),
        ("declarations.toml", '"float64"', '"torch.Double"'),
        ("declarations.toml", '["histc"]', '"aten::histc"'),
        ("declarations.toml", '"histc"', '"torch.ops.aten.histc"'),
        ("declarations.toml", "reason", "Reason"),
        ("declarations.toml", "ulp = 2", 'ulp = "2"'),
        ("baseline-1.toml", "format = 1", 'format = "1"'),
    ],
)
def test_other_spellings_mean_the_same(read_edited, name, old, new):
    assert read_edited(name, old, new) == read_edited(name)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("baseline-1.toml", '"crash"', "crash", ":24: not valid TOML"),
        ("baseline-1.toml", '"crash"', '"crsh"', ":24: .*Did you mean 'crash'"),
        ("baseline-1.toml", "run = ", "run =\xa0", r":25: .* at '\\xa0false'"),
        ("baseline-1.toml", "run =", "runs =", ":25: .*Did you mean 'run'"),
        ("baseline-1.toml", "run = false", 'run = "no"', ":25: `run`: Expected `bool`"),
        ("baseline-1.toml", "Takes the host down.", "", ":22: .*needs a `reason`"),
        ("baseline-1.toml", "<24.1", "<x y", ":26: `when`: '<x y' is no range"),
        ("baseline-1.toml", "format = 1", "format = 2", ":2: .*Upgrade"),
        ("baseline-1.toml", "emulated = true", "", ":1: missing the key `emulated`"),
        ("baseline-1.toml", "{int8|uint8}", "{a|b}" * 40, ":30: more than the limit"),
        ("declarations.toml", '"float16"', '"flaot16"', ":14: .*Did you mean 'float16'"),
        ("declarations.toml", "subnormals", "denormals", ":9: .*mean 'flushes-subnormals'"),
        ("declarations.toml", "[[deviations]]", "[[deviation]]", ":8: .*mean 'deviations'"),
        ("declarations.toml", "Sums in half precision.", " ", ":16: `reason`: must not be empty"),
        ("declarations.toml", "ulp = 2", "ulp = 0", ":15: `ulp`: Expected `int` >= 1"),
    ],
)
def test_an_error_gives_its_line_and_cause(read_edited, name, old, new, message):
    with pytest.raises(SetupError, match=message):
        read_edited(name, old, new)


def test_a_declaration_in_an_adapter_is_held_to_the_same_names():
    assert Unsupported(dtypes=("torch.half",), reason="r").dtypes == ("float16",)
    with pytest.raises(ValueError, match="Did you mean 'bfloat16'"):
        Unsupported(dtypes=("bflaot16",), reason="r")


@pytest.mark.parametrize("is_empty", [False, True])
def test_a_missing_baseline_is_an_error_unless_it_is_to_be_made(baseline, is_empty):
    if is_empty:
        baseline.touch()
    assert load_baseline(baseline, missing_ok=True) is None
    with pytest.raises(SetupError, match="--update-baseline"):
        load_baseline(baseline)


def test_an_oversized_file_is_refused(baseline):
    with baseline.open("wb") as file:
        file.truncate(TOML_SIZE_LIMIT + 1)
    with pytest.raises(SetupError, match="limit of 16 MiB"):
        load_baseline(baseline)
