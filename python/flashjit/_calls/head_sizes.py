"""The head sizes that the kernels take. torch.compile traces this."""

# Up to this size the kernels take values of any multiple of 8, and are as fast with a v of its own.
# Beyond it they take only the two wide sizes, and in fp8 only the larger.
NARROW = 256
WIDE = 384
WIDEST = 512
MULTIPLE = 8
FP8_MULTIPLE = 16


def padded(
    of_keys: int, of_values: int, is_fp8: bool = False, values_in_keys: bool = False
) -> tuple[int, int]:
    """The least sizes that hold these. One that is too large is left for the library to refuse."""
    multiple = FP8_MULTIPLE if is_fp8 else MULTIPLE
    of_keys, of_values = of_keys + -of_keys % multiple, of_values + -of_values % multiple
    if NARROW < of_values < WIDEST:
        of_values = WIDE if of_values <= WIDE and not is_fp8 else WIDEST
    return max(of_keys, of_values) if values_in_keys else of_keys, of_values


def need_no_padding(of_keys: int, of_values: int, is_fp8: bool = False) -> bool:
    """`decode` takes no others, since it never copies a cache."""
    return padded(of_keys, of_values, is_fp8) == (of_keys, of_values)
