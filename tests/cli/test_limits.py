"""The limits of docs/limits.md: within them work is done, and beyond them it is refused, both
under a cap on memory and processor time."""

import json
import struct
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest
from test_cli import PROGRAM, RUN, flashjit

MIB = 1 << 20
TINY = ("--heads", "1", "--seq-q", "8", "--head-dim", "8", "--dtype", "fp32")


@pytest.fixture(autouse=True)
def _with_a_cache_of_its_own(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", "cache")
    Path("cache/kernels-v1").mkdir(parents=True)


def capped(*words: str, status: int = 2) -> str:
    """What the program prints, given 256 MiB of memory and 10 s of a processor."""
    caps = 'ulimit -v 262144; ulimit -t 10; exec "$@"'
    done = subprocess.run(["sh", "-c", caps, "sh", PROGRAM, *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert len(done.stderr) < 1000
    return done.stdout + done.stderr


def saved(document: object, path: str = "in.json") -> str:
    Path(path).write_text(document if isinstance(document, str) else json.dumps(document))
    return path


def chain(start: str, step: str, count: int, result: str = "x") -> str:
    """Applies `step`, in which x is the last value and {i} its number, `count` times."""
    steps = "".join(f"let x = {step.format(i=i + 2)}; " for i in range(count))
    return f"let x = {start}; {steps}{result}"


def balanced(terms: list[str], operator: str = "+") -> str:
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return f"({balanced(terms[:half], operator)} {operator} {balanced(terms[half:], operator)})"


def reads(count: int) -> str:
    return balanced([f"exp(w[{i}])" for i in range(count)])


BEYOND: dict[str, Callable[[], object]] = {
    "at most 4096": lambda: {"score": balanced([f"score * {i}.5" for i in range(1400)])},
    "at most 1024": lambda: {"score": "score" + " - 1" * 1024},
    "more than 512 deep": lambda: {"mask": "(" * 500_000},
    "at most 1048576": lambda: {"mask": "true" + " " * MIB},
    "more than 65536 distinct terms": lambda: {
        "score": "+".join(f"(q+{i})**0x7fffffffffffffff" for i in range(30_000))
    },
    "more than 256 inputs": lambda: {"score": "+".join(f"a{i}[q]" for i in range(90_000))},
    "unknown name": lambda: {"mask": "".join(f"let a{i}=q;" for i in range(80_000)) + "z" * 128},
    "more than 16 MiB": lambda: " " * (16 * MIB + 1),
    "more than 8 deep": lambda: "[" * MIB,
    "more than 1024 keys": lambda: {f"k{i}": 0 for i in range(100_000)},
    "more than 262144 values": lambda: "[" + "{}," * (5 * MIB) + "{}]",
    "is a list": lambda: [{}] * 250_000,
    "missing closing quote": lambda: '{"mask": "' + "q" * (8 * MIB),
    "unknown dtype": lambda: {"dtype": "x" * MIB},
}


@pytest.mark.parametrize("message", BEYOND)
def test_a_variant_beyond_a_limit_is_refused(message: str) -> None:
    assert message in capped("emit", "--variant", saved(BEYOND[message]()))


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (reads(257) + " * score", "more than 256 places"),
        (chain(reads(256) + " * score", "x * tanh(x)", 200), "more than 65536 distinct terms"),
    ],
    ids=["reads", "terms"],
)
def test_too_large_a_derivative_is_refused(score: str, message: str) -> None:
    assert message in capped("emit", "--score", score, "--pass", "backward", "--grad", "w")


# Written out as trees, most of these have 2^250 terms or more.
LARGE = {
    "sums": {"mask": chain("q - kv", "x + x", 1000, "x < 9")},
    "products": {"mask": chain("q - kv", "x * x - x", 500, "x < 9")},
    "cases": {"mask": chain("q - kv", "min(abs(x), x + {i})", 500, "x < 9")},
    "truths": {"mask": chain("kv <= q", "where(x, x != (kv < {i}), !x)", 330)},
    "reals": {"mask": chain("q / 7", "x * x - x / (kv + 1)", 500, "x < 9")},
    "indices": {"mask": chain("q - kv", "ids[x, x + 1]", 500, "x < 9")},
    "comparisons": {
        "mask": chain(
            "q", "x + kv", 250, balanced([f"(x + ids[{i}] < 9)" for i in range(200)], "&&")
        ),
        "inputs": {"ids": {"dtype": "int64"}},
    },
    "slopes": {"score": chain("score", "max(x * x, tanh(x)) / x", 330)},
    "long slopes": {
        "score": chain("score", "tanh(x)", 1000, balanced([f"x * {i}.5" for i in range(1000)]))
    },
}


@pytest.mark.parametrize("name", LARGE)
def test_the_largest_expressions_give_source_of_like_size(name: str) -> None:
    source = capped("emit", "--pass", "backward", "--variant", saved(LARGE[name]), status=0)
    assert 1000 < source.count("\n") < 100_000


def test_shared_terms_cost_linear_time_on_the_cpu_and_in_the_reference() -> None:
    mask = chain("q - kv", "(x + x) // 2", 100, "x >= 0")
    score = chain("score", "(x + x) / 2", 100)
    words = ("--mask", mask, "--score", score, "--backward", "--check", "--json")
    result = json.loads(flashjit(*RUN, *TINY, *words).stdout)
    assert result["check"]["passed"]
    assert result["visible_pairs"] == 8 * 9 // 2


SIZES = list(range(8, 257, 8))
MANIFESTS: dict[str, Callable[[], object]] = {
    "4096 variants": lambda: [dict.fromkeys(("head_dim", "value_head_dim", "scale"), SIZES)],
    "with entry 5 of": lambda: [{"head_dim": SIZES, "value_head_dim": SIZES}] * 3000,
    "16 MiB of text": lambda: [{"scale": SIZES, "mask": "true" + " " * (MIB - 4)}],
    "entry 1 of 'variants' of in.json: mask": lambda: [
        {"mask": ["true" + " " * 999] * 4095 + [""]}
    ],
}


@pytest.mark.parametrize("message", MANIFESTS)
def test_a_manifest_is_measured_before_it_is_expanded(message: str) -> None:
    assert message in capped("warm", saved({"variants": MANIFESTS[message]()}))


def test_a_full_manifest_is_not_extended_until_it_cannot_be_read(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    full = json.dumps({"variants": [{"head_dim": SIZES, "value_head_dim": SIZES}] * 4})
    monkeypatch.setenv("FLASHJIT_RECORD", saved(full))
    assert "more than 4096 variants" in flashjit(*RUN, *TINY[:-2], "--causal").stderr
    assert Path("in.json").read_text() == full


def test_a_tuning_database_expands_no_list() -> None:
    entry = {"plan": {"head_dim": SIZES, "value_head_dim": SIZES}}
    saved({"version": 1, "entries": [entry] * 3000}, "cache/tuning.json")
    assert "is a list; expected an integer" in capped("cache", "verify", status=1)


def empty_tensors(count: int) -> str:
    fields = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    return json.dumps({f"t{i}": fields for i in range(count)})


HEADERS: dict[str, Callable[[], str]] = {
    "at most 16 MiB": lambda: "{}" + " " * (16 * MIB),
    "more than 4096 tensors": lambda: empty_tensors(200_000),
    "none of q, k, v": lambda: empty_tensors(4096),
    "more than 262144 values": lambda: '{"q": {"shape": [' + "1," * (7 * MIB) + "1]}}",
    "100000 axes": lambda: json.dumps(
        {"q": {"dtype": "U8", "shape": [1] * 100_000, "data_offsets": [0, 0]}}
    ),
    "nested too deeply": lambda: '{"q": [' + "{}," * MIB + "{}]}",
    "cut short": lambda: json.dumps(
        {"q": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}
    ),
}


@pytest.mark.parametrize("message", HEADERS)
def test_a_header_is_not_trusted_with_memory(message: str) -> None:
    header = HEADERS[message]().encode()
    Path("in").write_bytes(struct.pack("<Q", len(header)) + header)
    assert message in capped(*RUN, "--input", "in")


@pytest.mark.parametrize(
    ("path", "words", "status", "message"),
    [
        ("big", (*RUN, "--input", "big"), 2, "not a JSON object"),
        ("big", (*RUN, "--variant", "big"), 2, "more than 16 MiB"),
        ("big", ("warm", "big"), 2, "more than 16 MiB"),
        ("cache/tuning.json", ("cache", "verify"), 1, "too large"),
        ("cache/warmed.json", ("cache", "verify"), 1, "too large"),
        ("cache/kernels-v1/" + "0" * 32, ("cache", "verify"), 1, "1 damaged"),
    ],
)
def test_a_huge_file_is_not_read_whole(
    path: str, words: tuple[str, ...], status: int, message: str
) -> None:
    with Path(path).open("wb") as sparse:
        sparse.truncate(1 << 30)
    assert message in capped(*words, status=status)
