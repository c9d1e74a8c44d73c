from pathlib import Path

import pytest

import tensorkiln
from tensorkiln import errors, flags
from tensorkiln.flags import Flags


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        for name in ("TENSORKILN_FLAGS", "TF_XLA_FLAGS", "XLA_FLAGS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        return flags.from_environment()

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Flags()),
        ("--tf_enable_prng_ops_gpu=0", Flags(tf_enable_prng_ops_gpu=False)),
        ("--tf_enable_prng_ops_gpu=false --tf_enable_prng_ops_gpu", Flags(tf_enable_prng_ops_gpu=True)),
        ("--rng_algorithm=threefry\t--tf_xla_auto_jit=-1", Flags(rng_algorithm="threefry", tf_xla_auto_jit=-1)),
        ("'--xla_dump_to=a b#c'", Flags(xla_dump_to=Path("a b#c"))),
        ('--xla_disable_hlo_passes="a, b"', Flags(xla_disable_hlo_passes=("a", "b"))),
    ],
)
def test_values(read, text, expected):
    assert read(TENSORKILN_FLAGS=text) == expected


def test_a_file_from_windows(read, tmp_path):
    file = tmp_path / "my flags.txt"
    file.write_bytes("\ufeff--rng_algorithm=threefry\r\n# it's a comment\r\n--xla_dump_to='δ #ε'/c# # why\r\n".encode())
    assert read(TENSORKILN_FLAGS=str(file)) == Flags(rng_algorithm="threefry", xla_dump_to=Path("δ #ε/c#"))


def test_tensorflows_variables_count_for_less_and_may_hold_anything(read):
    found = read(
        XLA_FLAGS="--xla_gpu_cuda_data_dir=/x --xla_dump_to=dumps --tf_xla_min_cluster_size=3",
        TF_XLA_FLAGS="--tf_xla_cpu_global_jit --tf_xla_auto_jit=-1 --tf_xla_min_cluster_size=5",
        TENSORKILN_FLAGS="--tf_xla_auto_jit=2",
    )
    assert found == Flags(xla_dump_to=Path("dumps"), tf_xla_min_cluster_size=5, tf_xla_auto_jit=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--xla_dump_too=x", "unknown flag '--xla_dump_too=x' in TENSORKILN_FLAGS; did you mean '--xla_dump_to'"),
        ("--rng_algorithm=default", "'--rng_algorithm=default'.*one of philox, threefry"),
        ("--tf_enable_prng_ops_gpu=maybe", "maybe.*one of true, false, 1, 0"),
        ("--tf_xla_max_cluster_size=0", "at least 1"),
        ("--xla_dump_to", "needs a value"),
        ("--xla_dump_to='x", "No closing quotation"),
        ("rng_algorithm=philox", "nor a readable file.*did you mean '--rng_algorithm'"),
    ],
)
def test_load_reports_a_bad_flag(monkeypatch, text, message):
    monkeypatch.setenv("TENSORKILN_FLAGS", text)
    monkeypatch.setattr(flags, "_current", None)
    with pytest.raises(errors.OpError, match=message):
        tensorkiln.load("any.pb")


@pytest.mark.parametrize("name", flags.DEFINITIONS)
@pytest.mark.parametrize("value", ["", "\0", "²", "9" * 5000, "\udcff,="], ids=lambda value: ascii(value[:3]))
def test_any_value_is_taken_or_refused(name, value):
    try:
        assert isinstance(flags.parse([f"--{name}={value}"], "a test", Flags()), Flags)
    except errors.InvalidArgumentError as error:
        assert name in str(error)


def test_every_flag_is_documented():
    text = (Path(__file__).parents[1] / "docs" / "flags.md").read_text()
    assert [name for name in flags.DEFINITIONS if f"`--{name}" not in text] == []
