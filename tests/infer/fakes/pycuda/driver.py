"""A fake pycuda.driver that needs no GPU and detects misuse deterministically.

Work on a stream runs only when something synchronizes with it, so an early read returns stale bytes. Streams
are ordered only by events and host synchronization. Unordered accesses to the same memory are recorded in
`violations`, as are calls on which the real library leaks or aborts.

It is configured through the environment, so that builder processes inherit it: FAKE_GPU is the device name
("Orin" shares host memory), and FAKE_FAULTS lists the faults to inject.
"""

import itertools
import os
import threading
import weakref
from collections import Counter, deque

import numpy as np

violations = []
created_counts = Counter()
live_counts = Counter()
push_counts = Counter()
copy_counts = Counter()
enqueued_work = []

_initialised = False
_addresses = itertools.count(1 << 40, 1 << 32)
_memory = weakref.WeakValueDictionary()
_streams = weakref.WeakValueDictionary()
_synchronized_clock = Counter()  # per stream, the number of work items known to be complete


class Error(Exception):
    pass


class LogicError(Error):
    pass


class MemoryError(Error):
    pass


class device_attribute:
    INTEGRATED = 18


class host_alloc_flags:
    DEVICEMAP = 2


class event_flags:
    BLOCKING_SYNC = 1
    DISABLE_TIMING = 2


def has_fault(name):
    return name in os.environ.get("FAKE_FAULTS", "").split()


def require_context():
    if not push_counts[threading.get_ident()]:
        raise LogicError("explicit_context_dependent failed: invalid device context")


def init(flags=0):
    global _initialised  # noqa: PLW0603
    if has_fault("cuInit"):
        raise Error("cuInit failed: no CUDA-capable device is detected")
    _initialised = True


class Device:
    def __init__(self, number):
        if not _initialised:
            raise LogicError("cuDeviceGet failed: initialization error")

    def name(self):
        return os.environ.get("FAKE_GPU", "Fake RTX")

    def compute_capability(self):
        return (8, 7)

    def get_attribute(self, attribute):
        return {device_attribute.INTEGRATED: int(self.name() == "Orin")}[attribute]

    def retain_primary_context(self):
        if has_fault("cuDevicePrimaryCtxRetain"):
            raise MemoryError("cuDevicePrimaryCtxRetain failed: out of memory")
        live_counts["Context"] += 1
        return Context()


class Context:
    def push(self):
        push_counts[threading.get_ident()] += 1

    @staticmethod
    def pop():
        require_context()
        push_counts[threading.get_ident()] -= 1

    def detach(self):
        live_counts["Context"] -= 1


class ThreadOwnedResource:
    """A resource that only its creating thread may use or free, and only while the context is pushed."""

    _thread = None

    def __init__(self):
        require_context()
        self._thread = threading.get_ident()
        created_counts[type(self).__name__] += 1
        live_counts[type(self).__name__] += 1

    def _check_owner_thread(self):
        require_context()
        if self._thread != threading.get_ident():
            raise LogicError("invalid resource handle")

    def __del__(self):
        if self._thread:
            live_counts[type(self).__name__] -= 1
            if self._thread != threading.get_ident() or not push_counts[self._thread]:
                violations.append(f"{type(self).__name__} was freed outside its thread or context")


class _Memory(ThreadOwnedResource):
    def __init__(self, size, misalignment=0):
        super().__init__()
        self._bytes = np.full(size, 0xCD, np.uint8)
        self._accesses = []
        self._address = next(_addresses) + misalignment
        _memory[self._address >> 32] = self


class DeviceAllocation(_Memory):
    def __int__(self):
        return self._address


class PagelockedHostAllocation(_Memory):
    def __init__(self, size, flags):
        super().__init__(size, misalignment=64)  # CUDA guarantees no larger alignment for host memory
        self._mapped = flags & host_alloc_flags.DEVICEMAP
        self.__array_interface__ = self._bytes.__array_interface__

    def get_device_pointer(self):
        if not self._mapped:
            raise LogicError("cuMemHostGetDevicePointer failed: invalid argument")
        return self._address


def mem_alloc(size, /):
    if has_fault("cuMemAlloc") and live_counts["DeviceAllocation"] >= 3:
        raise MemoryError("cuMemAlloc failed: out of memory")
    return DeviceAllocation(size)


def pagelocked_empty(shape, dtype, order="C", mem_flags=0):
    assert dtype == np.uint8, "this fake supports only uint8"
    return np.asarray(PagelockedHostAllocation(shape, mem_flags))


def get_device_bytes(address, size):
    """Return a view of `size` bytes of device memory at `address`."""
    memory = _memory.get(int(address) >> 32)
    start = int(address) - memory._address if memory else -1
    if start < 0 or start + size > memory._bytes.size:
        raise LogicError("an illegal memory access was encountered")
    return memory._bytes[start : start + size]


class Work:
    """One work item on a stream. `clock` is a vector clock: per stream, the items known to precede it."""

    def __init__(self, kind, handle, clock, action):
        self.kind, self.handle, self.clock, self.action = kind, handle, clock, action

    def is_after(self, other):
        return self.clock[other.handle] >= other.clock[other.handle]

    def may_overlap(self, other):
        return not self.is_after(other) and not other.is_after(self)


class Stream(ThreadOwnedResource):
    def __init__(self, flags=0):
        super().__init__()
        self.handle = next(_addresses)
        self._work = deque()
        self._clock = Counter()
        _streams[self.handle] = self

    def wait_for_event(self, event, /):
        self._check_owner_thread()
        self._clock = self._clock | event._clock  # an event that was never recorded does not block

    def synchronize(self):
        self._check_owner_thread()
        _synchronize_to(self._clock)

    def __del__(self):
        if self._thread and self._work:
            violations.append("a stream was freed with work still in it")
        super().__del__()


def _synchronize_to(clock):
    if has_fault("synchronize"):
        for stream in _streams.values():
            while stream._work:
                stream._work.pop().action = None
        raise LogicError("synchronize failed: an illegal memory access was encountered")
    _run_work_until(clock)
    _synchronized_clock.update(clock - _synchronized_clock)


def _run_work_until(clock):
    for handle, count in clock.items():
        queue = _streams[handle]._work if handle in _streams else ()
        while queue and queue[0].clock[handle] <= count:
            work = queue.popleft()
            _run_work_until(work.clock)
            action, work.action = work.action, None
            action()


def enqueue_work(handle, kind, action, reads=(), writes=()):
    stream = _streams[handle]
    stream._check_owner_thread()
    stream._clock = (stream._clock | _synchronized_clock) + Counter([handle])
    work = Work(kind, handle, stream._clock, action)
    for address in (*reads, *writes):
        accesses, is_write = _memory[int(address) >> 32]._accesses, address in writes
        for other, other_is_write in accesses:
            if (is_write or other_is_write) and (other is work or work.may_overlap(other)):
                violations.append(f"{kind} races with {other.kind}")
        accesses[:] = [*(() if is_write else accesses), (work, is_write)]
    stream._work.append(work)
    enqueued_work.append(work)


class Event(ThreadOwnedResource):
    def __init__(self, flags=0):
        super().__init__()
        self._clock = Counter()

    def record(self, stream=None):
        self._check_owner_thread()
        self._clock = stream._clock
        return self

    def synchronize(self):
        self._check_owner_thread()
        _synchronize_to(self._clock)
        return self


def _view_pinned_bytes(array):
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, PagelockedHostAllocation):
        violations.append("an asynchronous copy used pageable memory")
    if not array.flags.c_contiguous:
        raise ValueError("ndarray is not contiguous")
    return array.reshape(-1).view(np.uint8)


def memcpy_htod_async(dest, src, stream=None):
    copy_counts["htod"] += 1
    host = _view_pinned_bytes(src)
    enqueue_work(
        stream.handle, "htod", lambda: np.copyto(get_device_bytes(dest, host.size), host), writes=[dest]
    )


def memcpy_dtoh_async(dest, src, stream=None):
    copy_counts["dtoh"] += 1
    host = _view_pinned_bytes(dest)
    enqueue_work(
        stream.handle, "dtoh", lambda: np.copyto(host, get_device_bytes(src, host.size)), reads=[src]
    )
