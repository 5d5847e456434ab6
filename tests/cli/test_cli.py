"""The command line, run as a user would run it. FLASHJIT_CLI names the program to test."""

import json
import os
import struct
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray
from safetensors.numpy import load_file, save, save_file

Tensors = dict[str, NDArray[Any]]

PROGRAM = Path(os.environ.get("FLASHJIT_CLI", Path(__file__).parents[2] / "build/bin/flashjit"))
RUN = ("run", "--device", "cpu")
SMALL = ("--heads", "2", "--seq-q", "40", "--head-dim", "16")
FILE = ("--input", "in.safetensors")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", str(tmp_path.parent / "cli-cache"))


def flashjit(*words: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([PROGRAM, *words], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def report(*words: str, status: int = 0) -> Any:
    return json.loads(flashjit(*words, "--json", status=status).stdout)


def refusal(*words: str) -> str:
    return flashjit(*words, status=2).stderr


def normal(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def qkv() -> Tensors:
    return {"q": normal(1, 5, 2, 16), "k": normal(1, 7, 1, 16, seed=1), "v": normal(1, 7, 1, 8)}


def run_on(tensors: Tensors, *words: str) -> Tensors:
    save_file(tensors, "in.safetensors", metadata={"format": "pt"})
    flashjit(*RUN, *FILE, "--output", "out.safetensors", "--check", *words)
    return load_file("out.safetensors")


@pytest.mark.parametrize("command", ["run", "emit", "explain", "bench", "warm", "tune", "doctor"])
def test_every_command_has_help(command: str) -> None:
    assert command in flashjit("--help").stdout
    assert "--json" in flashjit(command, "--help").stdout


def test_a_file_gives_the_types_and_sizes_and_gets_numpys_result() -> None:
    data: Tensors = {"bias": normal(5, 7).astype(np.float16), "dout": normal(1, 5, 2, 8, seed=2)}
    data |= qkv()
    got = run_on(data, "--causal", "--score", "add_bias(bias)", "--backward", "--grad", "bias")

    q, dout = (data[name][0].transpose(1, 0, 2) for name in ("q", "dout"))
    k, v = data["k"][0, :, 0], data["v"][0, :, 0]
    weights = np.exp(q @ k.T / 4 + data["bias"]) * np.tri(5, 7, 2)
    sums = weights.sum(-1, keepdims=True)
    weights /= sums
    dweights = dout @ v.T
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
    expected = {
        "out": (weights @ v).transpose(1, 0, 2)[None],
        "lse": np.log(sums)[None, ..., 0],
        "dq": (dscores @ k / 4).transpose(1, 0, 2)[None],
        "dk": np.einsum("hqk,hqd->kd", dscores, q / 4)[None, :, None],
        "dv": np.einsum("hqk,hqd->kd", weights, dout)[None, :, None],
        "dbias": dscores.sum(0),
    }
    assert got.keys() == expected.keys()
    for name, tensor in got.items():
        assert tensor.shape == expected[name].shape
        np.testing.assert_allclose(tensor, expected[name], atol=1e-5)


def test_boundaries_make_a_file_packed_and_may_be_int64() -> None:
    values = np.arange(6, dtype=np.float16).repeat(8).reshape(6, 1, 8)
    zeros = np.zeros_like(values)
    got = run_on({"q": zeros, "k": zeros, "v": values, "cu_seqlens_q": np.array([0, 2, 5])})
    assert got["out"][:, 0, 0].tolist() == [0.5, 0.5, 3, 3, 3, 0]
    assert got["lse"].shape == (1, 6)


def test_a_variant_file_leaves_to_the_tensors_only_what_it_omits() -> None:
    Path("v.json").write_text('\ufeff{"mask": "causal"}\r\n')
    expected = run_on(qkv(), "--causal")["out"]
    assert np.array_equal(run_on(qkv(), "--variant", "v.json")["out"], expected)
    Path("v.json").write_text('{"dtype": "bf16"}')
    assert "is fp32 [1, 7, 1, 16]; expected bf16" in refusal(*RUN, *FILE, "--variant", "v.json")


def test_random_data_with_every_option_passes_its_check() -> None:
    result = report(
        *(*RUN, "--lengths", "30,0,9", "--heads", "4", "--kv-heads", "2", "--head-dim", "16"),
        *("--mask", "scalar left: int; window(left, 0)", "--scalar", "left=3"),
        *("--score", "alibi(slopes[head])", "--fill", "slopes=values:0.5,0.25,0,1"),
        *("--sinks", "--dropout", "0.2", "--backward", "--grad", "slopes", "--deterministic"),
        *("--backward-form", "split", "--check"),
    )
    assert result["check"]["passed"]
    assert list(result["check"]["tensors"]) == ["out", "lse", "dq", "dk", "dv", "dsinks", "dslopes"]
    assert result["visible_pairs"] == 4 * ((4 * 30 - 6) + (4 * 9 - 6))
    forward = result["forward"]
    assert forward["tflops"] * forward["seconds"] * 1e12 == pytest.approx(4 * 16 * 576)


def test_a_failed_check_exits_with_1_and_names_the_place() -> None:
    data = qkv()
    data["q"][0, 3, 1, 0] = np.nan
    save_file(data, "in.safetensors")
    assert "worst at [0, 3, 1, 0]" in flashjit(*RUN, *FILE, "--check", status=1).stdout


def test_an_unused_tensor_is_mentioned() -> None:
    save_file(qkv() | {"bias": normal(5, 7)}, "in.safetensors")
    assert "bias" in flashjit(*RUN, *FILE).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--mask", "q >= && kv"), "column 6"),
        (("--mask", "ids[q] == ids[kv]"), "--fill ids="),
        (("--mask", "scalar n: int; kv < n"), "--scalar n="),
        (("--scalar", "n=1"), "no expression uses"),
        (("--batch", "2.5"), "--batch is '2.5'"),
        (("--batch", "-1"), "--batch is -1"),
        (("--kv-heads", "3"), "divisor of the 2 heads"),
        (("--heads", "4"), "--heads"),
        (("--dtype", "fp4"), "bf16"),
        (("--grad", "x"), "--backward"),
        (("--backward", "--grad", "x"), "'x'"),
        (("--lengths", "3,4"), "replaces"),
        (("--config", "nonsense=1"), "nonsense"),
        (("--variant", "absent.json"), "absent.json: No such file"),
        (("--no-such-flag",), "--no-such-flag"),
    ],
)
def test_a_bad_flag_is_refused_by_name(words: tuple[str, ...], message: str) -> None:
    assert message in refusal(*RUN, *SMALL, *words)


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ({"v": normal(1, 6, 1, 8)}, (), "v is fp32 [1, 6, 1, 8]; expected fp32 [1, 7, 1, 8]"),
        ({"k": normal(1, 7, 1, 16).astype(np.float16)}, (), "k is fp16"),
        ({"q": normal(1, 5, 2, 12)}, (), "q is fp32 [1, 5, 2, 12]"),
        ({"ids": np.zeros((2, 2), np.int32)}, ("--mask", "ids[kv] > 0"), "ids is int32 [2, 2]"),
        ({}, ("--backward",), "'dout'"),
        ({}, ("--seq-q", "9"), "--seq-q is 9, but q"),
        ({}, ("--output", "./in.safetensors"), "would replace"),
        (
            {name: normal(6, 1, 8) for name in "qkv"} | {"cu_seqlens_q": np.array([0, 4, 9])},
            (),
            "cu_seqlens_q[2] is 9",
        ),
    ],
)
def test_a_wrong_tensor_is_refused(change: Tensors, words: tuple[str, ...], message: str) -> None:
    save_file(qkv() | change, "in.safetensors")
    assert message in refusal(*RUN, *FILE, *words)


def save_with_extra(name: str, dtype: str, shape: list[int], size: int) -> None:
    """Writes the header itself, since NumPy lacks most of these types."""
    whole = save(qkv())
    end = 8 + struct.unpack("<Q", whole[:8])[0]
    header = json.loads(whole[8:end])
    for fields in header.values():
        fields["data_offsets"] = [offset + size for offset in fields["data_offsets"]]
    header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    text = json.dumps(header).encode()
    Path("in.safetensors").write_bytes(
        struct.pack("<Q", len(text)) + text + b"\xff" * size + whole[end:]
    )


@pytest.mark.parametrize(
    ("dtype", "shape", "size"),
    [
        ("U16", [3], 6),
        ("U32", [], 4),
        ("U64", [0, 2], 0),
        ("C64", [2], 16),
        ("F8_E8M0", [5], 5),
        ("F4", [2, 3], 3),
        ("F32", [1] * 8, 4),
    ],
)
def test_an_unused_tensor_may_be_of_any_kind(dtype: str, shape: list[int], size: int) -> None:
    expected = run_on(qkv())["out"]
    save_with_extra("extra", dtype, shape, size)
    assert "--input: extra" in flashjit(*RUN, *FILE, "--output", "again.safetensors").stderr
    assert np.array_equal(load_file("again.safetensors")["out"], expected)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ids", ("--mask", "ids[q] == ids[kv]")),
        ("sinks", ()),
        ("q_descale", ()),
        ("dout", ("--backward",)),
        ("dlse", ("--backward",)),
    ],
)
def test_a_used_tensor_of_another_type_is_refused(name: str, words: tuple[str, ...]) -> None:
    save_with_extra(name, "U16", [7], 14)
    assert f"the tensor '{name}': its dtype is \"U16\"" in refusal(*RUN, *FILE, *words)


def with_k(**fields: object) -> Callable[[bytes], bytes]:
    def damage(whole: bytes) -> bytes:
        end = 8 + struct.unpack("<Q", whole[:8])[0]
        header = json.loads(whole[8:end])
        header["k"] |= fields
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + whole[end:]

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-1], "the tensor 'v'"),
        (lambda whole: whole[:20], "cut short"),
        (lambda whole: b"", "0 bytes"),
        (lambda whole: whole + b"x", "follow the last tensor"),
        (lambda whole: whole[:8] + b"[" + whole[9:], "not a JSON object"),
        (with_k(dtype="F8_E8M0"), "the tensor 'k': its dtype"),
        (with_k(shape=[1, -7]), "the tensor 'k': its shape"),
        (with_k(shape=[2**40, 2**40]), "the tensor 'k'"),
        (with_k(data_offsets=[0, 4]), "the tensor 'k': its data_offsets"),
        (with_k(data_offsets=[4, 452]), "the tensor 'k' starts at byte 4"),
    ],
)
def test_a_damaged_file_is_refused(damage: Callable[[bytes], bytes], message: str) -> None:
    Path("in.safetensors").write_bytes(damage(save(qkv())))
    assert message in refusal(*RUN, *FILE, "--output", "out.safetensors")
    assert not Path("out.safetensors").exists()


def test_an_output_that_does_not_fit_leaves_the_old_file() -> None:
    Path("out").write_text("old")
    limited = 'trap "" XFSZ; ulimit -f 1; exec "$@"'
    words = ["sh", "-c", limited, "sh", str(PROGRAM), *RUN, *SMALL, "--output", "out"]
    assert subprocess.run(words, capture_output=True).returncode == 1
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out": "old"}


def paged() -> Tensors:
    """Two requests of 5 and 2 keys in pages of 4, each about to gain one."""
    return {
        "q": normal(2, 1, 4, 16),
        "k_cache": normal(4, 4, 1, 16, seed=1),
        "v_cache": normal(4, 4, 1, 16, seed=2),
        "k_new": normal(2, 1, 1, 16, seed=3),
        "v_new": normal(2, 1, 1, 16, seed=4),
        "cache_lengths": np.array([5, 2]),
        "page_table": np.array([[3, 0], [2, -1]]),
    }


def test_decoding_a_file_gets_numpys_result_and_the_changed_cache() -> None:
    data = paged()
    got = run_on(data, "--decode", "--splits", "2")
    for name in "kv":
        data[f"{name}_cache"][[0, 2], [1, 2]] = data[f"{name}_new"][:, 0]
        assert np.array_equal(got[f"{name}_cache"], data[f"{name}_cache"])
    for request, (pages, length) in enumerate([([3, 0], 6), ([2], 3)]):
        k, v = (data[name][pages].reshape(-1, 16)[:length] for name in ("k_cache", "v_cache"))
        weights = np.exp(data["q"][request, 0] @ k.T / 4)
        expected = weights @ v / weights.sum(-1, keepdims=True)
        np.testing.assert_allclose(got["out"][request, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ({}, (), "add --decode"),
        ({}, ("--decode", "--page-size", "8"), "--page-size is for random data"),
        ({}, ("--decode", "--rotary", "halves"), "rotary_cos"),
        ({}, ("--decode", "--backward"), "no backward pass"),
        ({}, ("--decode", "--ranks", "2"), "leave out --ranks"),
        ({"page_table": np.array([[3, 4], [2, -1]])}, ("--decode",), "page_table[0][1] is 4"),
        ({"cache_lengths": np.array([8, 2])}, ("--decode",), "do not fit"),
        ({"cache_lengths": np.array([2**32 + 5, 2])}, ("--decode",), "cache_lengths"),
        ({"cache_lengths": np.array([5.0, 2.0])}, ("--decode",), "expected integers"),
    ],
)
def test_a_wrong_cache_is_refused(change: Tensors, words: tuple[str, ...], message: str) -> None:
    save_file(paged() | change, "in.safetensors")
    assert message in refusal(*RUN, *FILE, *words)


@pytest.mark.parametrize(
    ("words", "cache_bytes"),
    [
        ("--batch 2 --seq-k 50 --batch-invariant --sinks", 100 * 128),
        ("--seq-k 50 --mask window(9,0) --layout bhsd --page-size 4 --append", 10 * 128),
        ("--lengths 3,0,1 --cache-lengths 40,5,9 --page-size 16 --append --causal", 49 * 128),
        ("--seq-q 3 --seq-k 50 --key-dtype e4m3 --append --rotary halves", 50 * 64),
        ("--seq-q 3 --seq-k 50 --append --rotary interleaved --hold-queries", 50 * 128),
        ("--seq-k 50 --dtype e5m2 --append", 50 * 64),
        ("--seq-k 50 --values-in-keys --value-head-dim 8 --append", 50 * 64),
    ],
)
def test_decoding_random_data_passes_its_check(words: str, cache_bytes: int) -> None:
    shape = ("--heads", "4", "--kv-heads", "2", "--head-dim", "16")
    result = report(*RUN, "--decode", "--check", *shape, *words.split())
    assert ("k_cache" in result["check"]["tensors"]) == ("--append" in words)
    speed = result["decode"]
    assert speed["terabytes_per_second"] * speed["seconds"] * 1e12 == pytest.approx(cache_bytes)


@pytest.mark.parametrize("flag", ["--page-size=4", "--splits=2", "--append", "--batch-invariant"])
def test_a_flag_for_decoding_is_refused_without_it(flag: str) -> None:
    assert f"{flag.split('=')[0]} needs --decode" in refusal(*RUN, *SMALL, flag)


def test_an_fp8_file_is_descaled() -> None:
    ones = np.full((1, 3, 1, 16), 0x38, dtype=np.uint8)
    data: Tensors = {"q": ones, "k": ones, "v": np.full(ones.shape, 3, dtype=np.float16)}
    raw = save(data | {"k_descale": np.array([[0.5]], dtype=np.float32)})
    (size,) = struct.unpack("<Q", raw[:8])
    header = raw[8 : 8 + size].replace(b'"U8"', b'"F8_E4M3"')
    Path("in.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + raw[8 + size :])
    flashjit(*RUN, *FILE, "--check", "--output", "out.safetensors")
    got = load_file("out.safetensors")
    np.testing.assert_allclose(got["lse"], 16 * 0.5 / 4 + np.log(3), atol=1e-5)
    assert got["out"].dtype == np.float16
    assert (got["out"] == 3).all()
    assert "fnuz" in refusal(*RUN, *SMALL, "--dtype", "e4m3fnuz")


def test_emit_and_explain_show_the_kernel_that_decodes() -> None:
    assert "decode" in [unit["name"] for unit in report("emit", "--pass", "decode")["units"]]
    result = report("explain", "--decode", "--mask", "window(99, 0)", "--cache-lengths", "500,9000")
    assert "decode" in [kernel["name"] for kernel in result["kernels"]]
    tiles = result["tiles"]
    assert tiles["picture"][0].startswith("...")
    assert len(tiles["picture"][0]) == -(-500 // tiles["tile_keys"])
    assert "needs --decode" in refusal("explain", "--key-dtype", "e4m3")


def test_emit_gives_the_source_of_the_pass_asked_for() -> None:
    assert "HopperForward" in flashjit("emit", "--causal", "--arch", "sm_90a").stdout
    units = report("emit", "--pass", "backward", "--backward-form", "split", "--output", "to")
    names = {unit["name"] for unit in units["units"]}
    assert {"backward", "backward_dq"} <= names
    assert "forward" not in names
    for unit in units["units"]:
        folder = Path("to", unit["name"])
        for name, text in (unit["headers"] | {unit["name"] + ".cu": unit["source"]}).items():
            assert (folder / name).read_text() == text
    assert "forward, backward" in refusal("emit", "--pass", "sideways")
    assert "sm_90a" in refusal("emit", "--arch", "sm_10")


def test_explain_draws_the_tiles_of_the_chosen_configuration() -> None:
    tiles = ("--config", "forward.tile_queries=128", "--config", "forward.tile_keys=64")
    result = report("explain", "--causal", "--seq-q", "384", "--score", "3 * score", *tiles)
    assert result["tiles"]["picture"] == ["++....", "##++..", "####++"]
    assert float(result["derivative"]) == 3
    kernel = result["kernels"][0]
    assert kernel["config"]["forward.tile_keys"] == 64
    assert 0 < kernel["registers"] <= 255


def test_explain_reads_the_inputs_that_it_is_given() -> None:
    words = ("explain", "--seq-q", "256", "--mask", "same_document(ids)")
    assert "without values for ids" in flashjit(*words).stdout
    assert report(*words, "--fill", "ids=runs:128,128")["tiles"]["picture"] == ["#.", ".#"]


def test_bench_times_plans_and_both_passes() -> None:
    result = report(
        "bench", "--device", "cpu", *SMALL, "--causal", "--backward", "--seconds", ".01"
    )
    assert result["plan"]["cold"]["compiled"] > 0
    assert "disk" not in result["plan"]
    (case,) = result["cases"]
    assert case["visible_pairs"] == 2 * 40 * 41 // 2
    forward, backward = (case[n]["tflops"] * case[n]["seconds"] for n in ("forward", "backward"))
    assert backward / forward == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("grid", "count"),
    [("dense", 18), ("odd", 6), ("varlen", 6), ("variants", 6), ("fp8", 4), ("decode", 4)],
)
def test_a_grid_lists_its_cases(grid: str, count: int) -> None:
    cases = report("bench", "--grid", grid, "--list")["cases"]
    assert len({case["name"] for case in cases}) == count
    assert "--grid decides" in refusal("bench", "--grid", grid, "--heads", "2")


def test_doctor_reports_every_component() -> None:
    result = report("doctor")
    assert "cpu" in result["devices"]
    components = {finding["component"] for finding in result["findings"]}
    assert components == {"driver", "gpu", "nvrtc", "nccl", "llvm", "cache"}
    if "cuda" not in result["devices"]:
        assert flashjit("run", "--device", "cuda", *SMALL, status=1).stderr


@pytest.mark.parametrize("words", [("--backward", "--sinks"), ("--decode", "--seq-k", "30")])
def test_run_writes_and_checks_the_greatest_scores(words: tuple[str, ...]) -> None:
    words += ("--dtype", "fp16")
    done = flashjit(*RUN, *SMALL, *words, "--causal", "--max-score", "--check", "--output", "out")
    assert "max_score" in done.stdout
    results = load_file("out")
    assert results["max_score"].shape == results["lse"].shape
    assert np.isfinite(results["max_score"]).any()
    assert (results["max_score"] <= results["lse"] + 1e-6).all()


def test_explain_says_that_decoding_loads_each_read_for_each_score() -> None:
    (read,) = report("explain", "--decode", "--score", "score + gates[kv]")["reads"]
    assert (read["read"], read["place"], list(read["slow"])) == ("gates[kv]", "key", ["decode"])
