"""Which strided inputs are copied on their way to a GPU. The rule needs no GPU to check."""

import kda_cases
import pytest
import torch

from tercet.kda._memory import aligned_for_gpu, aligned_state


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("layout", "in_place", "state_in_place"),
    [
        pytest.param(lambda x: x, True, True, id="contiguous"),
        pytest.param(kda_cases.inside_nan(8), True, True, id="aligned_slice"),
        pytest.param(kda_cases.stored_with_swapped(1, 2), True, True, id="heads_first"),
        pytest.param(kda_cases.repeated_along(0), True, True, id="expanded"),
        pytest.param(kda_cases.stored_with_swapped(2, 3), False, True, id="transposed"),
        pytest.param(kda_cases.repeated_along(3), False, False, id="expanded_last"),
        pytest.param(kda_cases.inside_nan(1), False, False, id="odd_strides"),
        pytest.param(kda_cases.off_alignment, False, False, id="odd_address"),
        pytest.param(kda_cases.every_other, False, False, id="every_other"),
    ],
)
def test_only_what_the_kernels_cannot_read_is_copied(dtype, layout, in_place, state_in_place):
    x = layout(torch.randn(2, 3, 64, 128).to(dtype))
    for prepare, expected, unit_axes in ((aligned_for_gpu, in_place, (3,)), (aligned_state, state_in_place, (2, 3))):
        got = prepare(x)
        assert torch.equal(got, x)
        assert (got.data_ptr() == x.data_ptr()) == expected
        assert got.data_ptr() % 16 == 0
        assert [axis for axis in range(4) if got.stride(axis) * dtype.itemsize % 16] in [[a] for a in unit_axes]
        assert 1 in got.stride()
