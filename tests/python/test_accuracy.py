"""On peaked scores, flashjit is about as accurate as FlashAttention-2."""

import pytest

from peers_suite.accuracy import Accuracy
from peers_suite.cases import GRIDS, PASSES, Case, make_data
from peers_suite.contenders import Flashjit
from peers_suite.peaks import SHARPER_PEAKS

LIMIT = 1.2


def ratios_beyond_the_limit(case, families):
    data = make_data(case)
    accuracy = Accuracy(case, data)
    ratios = {}
    for kernels in families:
        for pass_name in PASSES:
            results = Flashjit("fj", {"kernels": kernels}).bind(case, data, pass_name)()
            for tensor, errors in accuracy.errors(results).items():
                ratios[kernels, pass_name, tensor] = errors["rms_ratio"]
    assert len(ratios) == 7 * len(families)
    return {key: ratio for key, ratio in ratios.items() if not ratio <= LIMIT}


@pytest.mark.gpu
@pytest.mark.parametrize("case", GRIDS["peaked"], ids=lambda case: case.label.replace(" ", "-"))
def test_both_families_of_kernels(case):
    assert ratios_beyond_the_limit(case, ("automatic", "portable")) == {}


@pytest.mark.parametrize("peaks", SHARPER_PEAKS, ids=str)
def test_the_cpu_against_the_flash_kernel_that_pytorch_has_there(peaks):
    case = Case(1, 16, 16, 200, 200, 64, device="cpu", scores=peaks)
    assert ratios_beyond_the_limit(case, ("automatic",)) == {}
