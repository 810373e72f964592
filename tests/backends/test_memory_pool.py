import torch

from dalivision._backends.memory import MemoryPool

SIZE = 2**20


def test_pages_are_reused_only_after_the_last_view_is_dropped():
    pool = MemoryPool()
    first = pool.new_bytes(SIZE).fill_(7)
    address, view = first.data_ptr(), first[5:9].numpy()
    del first
    second = pool.new_bytes(SIZE).fill_(9)
    assert second.data_ptr() != address and view.tolist() == [7] * 4
    del view
    assert pool.new_bytes(SIZE - 100).tolist()[:4] == [7] * 4


def test_trim_unmaps_what_recent_batches_have_no_use_for():
    pool = MemoryPool()
    pool.new_bytes(8 * SIZE).fill_(1)
    pool.trim()
    pool.new_bytes(SIZE)
    pool.trim()
    assert not pool.new_bytes(8 * SIZE).any()


def test_a_tensor_outlives_its_pool_and_can_be_shared():
    tensor = MemoryPool().new_bytes(SIZE).fill_(3)
    assert torch.equal(tensor.share_memory_(), torch.full((SIZE,), 3, dtype=torch.uint8))
