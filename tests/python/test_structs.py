"""The package's mirror of the C headers is what a C compiler makes of them."""

import ctypes
import re
import subprocess
from pathlib import Path

from flashjit._native import communicator, library

INCLUDE = Path(__file__).parents[2] / "include"
C_NAMES = {
    "TensorView": "tensor",
    "_TokenRange": "token_range",
    "_Options": "distributed_options",
    "_PlanInfo": "distributed_plan_info",
}
C_TYPES = {
    ctypes.c_int32: "int32_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_size_t: "size_t",
    ctypes.c_double: "double",
    ctypes.c_int64 * library.MAX_RANK: "int64_t*",
    library.TensorView: "flashjit_tensor",
    library.Placement: "flashjit_placement",
    library.PreparedMask: "flashjit_prepared_mask",
}
# Python spells nested structs out.
PATHS = {f"{x}_descale": f"descales.{x}" for x in "qkv"}
PATHS |= {x: f"rotary.{x}" for x in ("cos", "sin", "halves", "fixed_queries")}
PATHS |= {x: f"blocks.{x}" for x in ("indices", "counts", "full_indices", "full_counts")}
IN_CACHE = ("k", "v", "lengths", "slots", "left_padding", "page_table")


def struct_facts(struct):
    name = C_NAMES.get(struct.__name__) or "_".join(re.findall("[A-Z][a-z]+", struct.__name__))
    c_type = f"flashjit_{name.lower()}"
    yield f"sizeof({c_type}) == {ctypes.sizeof(struct)}"
    for member, kind in struct._fields_:
        cached = struct is library.DecodeArguments and member in IN_CACHE
        paths = {} if struct is library.AppendArguments else PATHS
        path = f"cache.{member}" if cached else paths.get(member, member)
        value = f"(({c_type}*)0)->{path}"
        yield f"offsetof({c_type}, {path}) == {getattr(struct, member).offset}"
        yield f"sizeof({value}) == {ctypes.sizeof(kind)}"
        if kind in C_TYPES:
            yield f"_Generic({value}, {C_TYPES[kind]}: 1, default: 0)"


def test_structs_and_constants():
    structs = {
        x
        for x in (*vars(library).values(), *vars(communicator).values())
        if isinstance(x, type) and issubclass(x, ctypes.Structure)
    }
    assert {library.DecodeArguments, communicator._Options} < structs
    constants = {name: library.DTYPE_CODES[x] for x, name in library.DTYPE_NAMES.items()}
    constants |= {f"device_{name}": code for name, code in library.DEVICE_KINDS.items()}
    constants |= {f"layout_{name}": code for name, code in library.LAYOUT_CODES.items()}
    constants |= {"max_rank": library.MAX_RANK, "unique_id_bytes": communicator._UNIQUE_ID_BYTES}
    statuses = ("invalid_argument", "platform_error", "out_of_memory")
    constants |= dict(zip(statuses, library._EXCEPTIONS, strict=True))
    facts = [f"FLASHJIT_{name.upper()} == {value}" for name, value in constants.items()]
    facts += [fact for struct in structs for fact in struct_facts(struct)]
    source = '#include "flashjit/distributed.h"\n'
    source += "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    command = ["cc", "-std=c11", "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_signatures():
    text = "".join(x.read_text() for x in INCLUDE.glob("flashjit/*.h"))
    declared = dict(re.findall(r"(flashjit_\w+)\(([^)]*)\);", text))
    for name, kinds in (library._SIGNATURES | communicator._SIGNATURES).items():
        expected = [
            "pointer" if "*" in x or "[" in x else x.split()[0] for x in declared[name].split(",")
        ]
        assert [C_TYPES.get(kind, "pointer") for kind in kinds] == expected, name
