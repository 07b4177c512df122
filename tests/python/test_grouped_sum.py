"""Each group's column sums."""

import pytest
import torch
from support.arrays import BF16, FP16, FP32, integers, offsets_of, place
from support.backends import every_device
from support.backward_gemms import group_sums
from support.compare import assert_close, assert_exact, raises
from support.formats import same_bits
from support.gradients import run_guarded

import moiety


@pytest.mark.per_card
@every_device
@pytest.mark.parametrize(
    ("dtype", "columns", "order"), [(BF16, 520, "row"), (FP32, 8, "row"), (FP16, 77, "odd")]
)
def test_grouped_sum_is_exact_for_any_groups(backend, dtype, columns, order):
    counts = [0, 1, 127, 128, 129, 0, 0, 256, 5000, *range(70), 0]
    y = place(integers(sum(counts) + 200, columns, bound=5), dtype, backend.device, order)
    y[sum(counts) :] = torch.nan
    for index_type, max_sms in [(torch.int32, None), (torch.int64, 2)]:
        offsets = offsets_of(counts, backend.device, index_type)
        sums = run_guarded(moiety.grouped_sum, backend.device, y=y, offsets=offsets, max_sms=max_sms)
        assert sums.dtype == FP32
        assert_exact(sums, group_sums(y, offsets))


@every_device
def test_grouped_sum_repeats_its_bits_wherever_a_group_lies(backend):
    y = place(torch.randn(3000, 264), BF16, backend.device)
    sums = moiety.grouped_sum(y, offsets_of([37, 2963], backend.device))
    assert_close(sums, group_sums(y, offsets_of([37, 2963], "cpu")))
    assert same_bits(moiety.grouped_sum(y[37:], offsets_of([2963], backend.device)), sums[1:])


@every_device
def test_grouped_sum_of_nothing(backend):
    offsets = offsets_of([0, 0], backend.device)
    for shape, groups in [((0, 8), 2), ((4, 0), 2), ((4, 8), 0)]:
        y = torch.ones(shape, dtype=BF16, device=backend.device)
        sums = run_guarded(moiety.grouped_sum, backend.device, y=y, offsets=offsets[:groups])
        assert sums.shape == (groups, shape[1])
        assert not sums.any()


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_grouped_sum_clamps_offsets_on_a_gpu(monkeypatch):
    monkeypatch.delenv("MOIETY_CHECK", raising=False)
    y = place(integers(300, 8), BF16, "cuda")
    sums = run_guarded(moiety.grouped_sum, "cuda", y=y, offsets=torch.tensor([-5, 200, 100, 2**40, 7]).cuda())
    assert_exact(sums, group_sums(y, torch.tensor([0, 200, 200, 300, 300])))


def test_grouped_sum_refuses_bad_offsets():
    with raises(ValueError, "grouped_sum|offsets[1] is 9"):
        moiety.grouped_sum(torch.ones(8, 4), torch.tensor([2, 9]))
    with raises(ValueError, "offsets has shape [4097]; expected at most 4096"):
        moiety.grouped_sum(torch.ones(8, 4), torch.zeros(4097, dtype=torch.int32))
