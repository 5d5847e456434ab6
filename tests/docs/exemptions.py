"""The examples that are not simply run on the CPU, each by the way that its text starts."""

# Without a GPU, a command must get as far as asking for one, and C++ is only compiled.
NEED_A_GPU = (
    "flashjit tune ",
    "flashjit bench --device cuda ",
    "const flashjit::TuneReport ",
    "#include <flashjit/distributed.hpp>",
)

# These would compile for too long. They must get as far as asking for NVRTC.
COMPILE_MUCH = ("flashjit warm ",)

NOT_RUN = {
    "a listing": (
        "Variant ──analyse",
        "block      = ",
        "mask, column 6: ",
        "harness: fault in kernel ",
    ),
    "stands for the reader's own program": (
        "FLASHJIT_CACHE_DIR=kernels FLASHJIT_NO_COMPILE=1 ./server",
        "FLASHJIT_RECORD=mine.json python train.py",
    ),
    "builds the project or runs its tests": (
        "scripts/",
        ".ci/run",
        "ctest ",
        ".venv/bin/python -m pytest ",
        "cmake --build ",
        "build/bin/test_",
        "build/harness/run ",
    ),
    "installs, as scripts/test-embedding and scripts/test-wheel do": (
        "cmake --install ",
        "pip install ",
    ),
    "a long benchmark for GPUs": ("mpirun ", "build/bin/bench_distributed", "benchmarks/peers.py "),
    "reads the results of such a benchmark": ("benchmarks/chart.py ",),
}
