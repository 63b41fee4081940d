import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm.launch.workers.channel import Channel
from vlm.launch.workers.shared_memory import Segment, create_segment


def connect(size):
    """A function that sends an array, and returns it as it was received, with whether it lies in shared memory."""
    one, other = socket.socketpair()
    descriptor = create_segment(size)
    incoming = Segment(os.dup(descriptor), "the size")
    sender, receiver = Channel(one, Segment(descriptor, "the size")), Channel(other, incoming=incoming)

    def carry(array):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(sender.send, {"pixels": array}, lend_arrays=True)
            received = receiver.receive()["pixels"]
        return received, np.shares_memory(received, incoming.window(0, size))

    return carry


@given(st.lists(st.tuples(st.integers(1, 30_000), st.booleans()), max_size=25))
def test_what_the_reader_keeps_is_never_overwritten(messages):
    carry, kept = connect(2**16), []
    for fill, (size, drops_oldest) in enumerate(messages):
        kept.append((fill, size, carry(np.full(size, fill, np.uint8))[0]))
        del kept[:drops_oldest]
        assert all(array.tolist() == [fill] * size for fill, size, array in kept)
    kept.clear()
    assert carry(np.zeros(60_000, np.uint8))[1], "everything was given back"


def test_a_message_larger_than_the_segment_goes_by_socket(caplog):
    carry, large = connect(2**16), np.arange(10**6)
    for _ in range(2):
        received, is_shared = carry(large)
        assert (np.array_equal(received, large), is_shared) == (True, False)
    assert len(caplog.records) == 1


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="macOS has no /dev/shm to fill")
def test_a_full_dev_shm_warns_and_is_never_touched(monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    carry = connect(2**26)
    assert carry(np.ones(10))[1]
    monkeypatch.setattr(os, "posix_fallocate", full)
    received, is_shared = carry(np.ones(10**6))
    assert (received.sum(), is_shared, "--shm-size" in caplog.text) == (10**6, False, True)
    assert carry(np.ones(10))[1], "what is reserved already stays in use"
