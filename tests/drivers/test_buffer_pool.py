from rtfuse.drivers.gige.buffer_pool import acquire_pooled_array


def test_memory_is_reused_only_after_its_last_view_is_freed():
    frame = acquire_pooled_array((4, 6))
    address, corner = frame.ctypes.data, frame[2:, 2:].reshape(2, -1, 2)
    del frame
    other = acquire_pooled_array((4, 6))
    assert other.ctypes.data != address
    del corner
    assert acquire_pooled_array((4, 6)).ctypes.data == address
    assert acquire_pooled_array((3, 3)).shape == (3, 3)
