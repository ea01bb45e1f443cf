"""A write to any byte of a tensor shows in its checksum, and one beside it does not."""

import shutil
import subprocess

import pytest
import torch

from support import DEVICE
from torch2trt._runtime import checksums

SPANS = [(3, 4), (5, 7), (8, 16), (17, 17), (19, 200_003), (200_003, 200_011)]


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs CUDA's assembler")
def test_the_kernel_assembles(tmp_path):
    subprocess.run(["ptxas", "-arch=sm_87", checksums.SOURCE, "-o", tmp_path / "checksum.cubin"], check=True)
    assert (tmp_path / "checksum.cubin").stat().st_size


@pytest.mark.parametrize(("start", "end"), SPANS)
def test_the_kernels_table_has_each_byte_once(start, end):
    rows = list(checksums.rows_for(start, end - start))
    words = [(address + 8 * word, mask) for address, count, mask in rows for word in range(count)]
    read = [address + byte for address, mask in words for byte in range(8) if mask >> 8 * byte & 255 == 255]
    assert read == list(range(start, end)) and all(address % 8 == 0 for address, _ in words)


def sums_of(memory):
    return (checksums.DeviceChecksums if memory[0].is_cuda else checksums.HostChecksums)(memory)


def changed(sums):
    sums.mark()
    sums.start()
    return sums.changed()


def test_one_changed_bit_shows_in_its_own_tensor_alone():
    data = torch.randint(256, (200_020,), dtype=torch.uint8, device=DEVICE)
    sums = sums_of([data[start:end] for start, end in SPANS])
    for place in [*range(40), *range(40, 200_000, 4099), *range(199_990, 200_020)]:
        data[place] ^= 1 << place % 8
        assert changed(sums) == {number for number, (start, end) in enumerate(SPANS) if start <= place < end}
        data[place] ^= 1 << place % 8
    assert not changed(sums)


@pytest.mark.parametrize("change", [torch.neg, lambda x: x.flip(0), lambda x: x.roll(2)])
def test_changes_that_a_plain_sum_would_miss_show(change):
    x = torch.randn(1024, device=DEVICE)
    sums = sums_of([x.view(torch.uint8)])
    x.copy_(change(x))
    assert changed(sums) == {0}


@pytest.mark.gpu
def test_a_write_that_is_still_in_the_queue_shows():
    x = torch.zeros(1 << 20, dtype=torch.uint8, device=DEVICE)
    sums = sums_of([x])
    torch.cuda._sleep(50_000_000)
    x[-1:].fill_(1)
    assert changed(sums) == {0}
