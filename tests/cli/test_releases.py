"""Compilers and caches that have aged. Copies of tests/cache/mock/release.cpp play each NVRTC."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from test_cli import PROGRAM, flashjit, refusal, report

MOCK = PROGRAM.parents[1] / "mock_release/libmock_release.so"
WARM = ("warm", "--head-dim", "16")

pytestmark = pytest.mark.skipif(not MOCK.exists(), reason="this build has no mock of NVRTC")


def install(release: str) -> Path:
    folder = Path(release, "lib").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"libnvrtc-builtins.so.{release}").touch()
    return Path(shutil.copy(MOCK, folder / f"libnvrtc.so.{release[:2]}"))


@pytest.fixture(autouse=True)
def use(tmp_path: Path, monkeypatch: pytest.MonkeyPatch):
    """Chooses the NVRTC, and the major version of a driver that has no GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", str(tmp_path / "cache"))

    def choose(release: str, driver: int = 13) -> None:
        monkeypatch.setenv("FLASHJIT_NVRTC", str(install(release)))
        folder = tmp_path / f"driver/{driver}.0/lib"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(MOCK, folder / "libcuda.so.1")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")

    return choose


def compilers() -> list[str]:
    return sorted(kernel["description"] for kernel in report("cache", "list")["kernels"])


def nvrtc_finding():
    done = flashjit("doctor", "--json")
    return next(x for x in json.loads(done.stdout)["findings"] if x["component"] == "nvrtc")


@pytest.mark.parametrize(("driver", "package"), [(12, "nvrtc-cu12`"), (13, "nvrtc`")])
def test_a_serialised_kernel_is_warned_of_once_by_each_process(use, driver, package) -> None:
    use("12.6", driver)
    first, again = flashjit(*WARM, "--json"), flashjit(*WARM, "--json")
    assert json.loads(again.stdout)["compiled"] == 0
    for done in (first, again):
        (line,) = done.stderr.splitlines()
        assert "warning: NVRTC 12.6" in line
        assert "wgmma.mma_async instructions are serialized" in line
        assert f"upgrade NVRTC with `pip install --upgrade nvidia-cuda-{package}" in line


def test_a_newer_compiler_replaces_only_the_serialised_kernels(use) -> None:
    use("12.6")
    slow = report(*WARM)["kernels"] - 1
    use("12.4")
    assert report(*WARM)["compiled"] == 0
    use("13.0")
    done = flashjit(*WARM, "--json")
    assert (json.loads(done.stdout)["compiled"], done.stderr) == (slow, "")
    assert compilers() == ["NVRTC 12.6"] + ["NVRTC 13.0"] * slow
    use("13.5")
    assert report(*WARM)["compiled"] == 0


@pytest.mark.parametrize("obstacle", ["NO_COMPILE", "NVRTC", "MOCK_BROKEN"])
def test_a_serialised_kernel_serves_where_no_better_can_be_had(use, monkeypatch, obstacle) -> None:
    use("12.6")
    flashjit(*WARM)
    use("13.0")
    monkeypatch.setenv(f"FLASHJIT_{obstacle}", "1")
    assert "upgrade NVRTC" in flashjit(*WARM).stderr
    assert set(compilers()) == {"NVRTC 12.6"}


def test_a_hit_on_a_sound_kernel_opens_no_compiler(use, monkeypatch) -> None:
    use("12.8")
    monkeypatch.setenv("FLASHJIT_LOG", "debug")
    assert "loaded NVRTC" in flashjit(*WARM).stderr
    assert "loaded NVRTC" not in flashjit(*WARM).stderr


# Minor versions above any real one's, since the machine has an NVRTC of its own.
@pytest.mark.parametrize(("driver", "best"), [(12, "12.100"), (13, "13.90")])
def test_the_newest_that_the_driver_allows_is_taken(use, monkeypatch, driver, best) -> None:
    use("12.6", driver)
    monkeypatch.delenv("FLASHJIT_NVRTC")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(install("12.4").parent), prepend=":")
    places = {"CUDA_HOME": "12.90", "CUDA_PATH": "12.101", "VIRTUAL_ENV": "12.100"}
    for variable, release in (places | {"CONDA_PREFIX": "13.90"}).items():
        monkeypatch.setenv(variable, str(install(release).parents[1]))
    install("12.101").write_text("damaged")
    assert nvrtc_finding()["detail"].startswith(f"version {best} at")


@pytest.mark.parametrize(
    ("release", "usable", "old"),
    [("12.0", False, True), ("12.6", True, True), ("12.8", True, False)],
)
def test_doctor_says_when_to_upgrade(use, release, usable, old) -> None:
    use(release)
    found = nvrtc_finding()
    assert (found["usable"], "upgrade NVRTC" in found["detail"]) == (usable, old)


def test_what_an_old_compiler_cannot_assemble_asks_for_a_newer_in_one_line(use) -> None:
    use("12.0")
    (line,) = flashjit(*WARM, "--pass", "backward", "--json", status=1).stderr.splitlines()
    assert "Vector operand is not allowed" in line
    assert "upgrade NVRTC" in line
    flashjit(*WARM, "--pass", "backward", "--arch", "sm_80")


@pytest.mark.parametrize(
    ("arch", "old", "new"), [("sm_103", "12.8", "12.9"), ("sm_107", "13.0", "13.5")]
)
def test_a_new_architecture_needs_only_a_compiler_that_knows_it(use, arch, old, new) -> None:
    use(old)
    assert "upgrade NVRTC" in flashjit(*WARM, "--arch", f"sm_80,{arch}", status=1).stderr
    assert not Path("cache").exists()
    use(new)
    assert report(*WARM, "--arch", arch)["compiled"] > 1


def test_an_unlisted_architecture_gets_the_kernels_of_the_smallest_card() -> None:
    def units(arch: str):
        return report("emit", "--head-dim", "256", "--pass", "backward", "--arch", arch)["units"]

    assert units("sm_107") == units("sm_120") != units("sm_100")


def test_no_upgrade_is_advised_where_it_would_not_help(use) -> None:
    use("13.0")
    assert "expected sm_110" in refusal(*WARM, "--arch", "sm_101")
    assert "upgrade" not in refusal(*WARM, "--arch", "sm_85")


def test_verify_reports_kernels_that_are_too_new_for_the_driver(use) -> None:
    use("13.0")
    flashjit(*WARM)
    flashjit("cache", "verify")
    use("12.8", driver=12)
    assert "driver cannot load" in flashjit("cache", "verify", status=1).stdout
    flashjit(*WARM)
    flashjit("cache", "verify")


def contents(folder: str) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_verify_gives_the_command_that_rebuilds_another_releases_folder(use) -> None:
    use("13.0")
    folder = "it's $old"
    shutil.copytree(Path(__file__).parent / "stored/version-1/cache", folder)
    found = report("cache", "verify", "--cache-dir", folder, status=1)
    assert (found["intact"], found["damaged"]) == (1, 0)
    (problem,) = found["problems"]
    assert "another release" in problem

    path = {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    subprocess.run(problem.split("`")[1], shell=True, check=True, env=os.environ | path)
    rebuilt = report("cache", "verify", "--cache-dir", folder)
    assert rebuilt["intact"] - 1 == found["missing"] > 1


def test_verify_passes_what_this_release_warmed_in_several_runs(use) -> None:
    use("13.0")
    flashjit(*WARM, "--causal")
    flashjit("cache", "clear")
    flashjit(*WARM, "--arch", "sm_80")
    flashjit(*WARM, "--backward")
    assert report("cache", "verify")["missing"] == 0


@pytest.mark.parametrize(
    "damaged",
    [
        b'{"version": 1, "vari',
        b"\0" * 64,
        b"[]",
        b'{"variants": [{"head_dim": 3}]}',
        b'// mine\n{"variants": []}',
    ],
)
def test_warm_beside_a_damaged_list_says_what_to_do_and_loses_nothing(use, damaged) -> None:
    use("13.0")
    flashjit(*WARM)
    listed = Path("cache/warmed.json")
    listed.write_bytes(damaged)
    before = contents("cache")
    messages = [flashjit(*WARM, "--causal", status=1).stderr]
    if not damaged.startswith(b"//"):
        messages += [refusal("warm", str(listed))]
        messages += report("cache", "verify", status=1)["problems"]
    for message in messages:
        assert str(listed) in message
        assert "move it away" in message
    assert contents("cache") == before

    listed.rename("aside.json")
    assert report(*WARM)["compiled"] == 0
    flashjit("cache", "verify")
