"""The thread that owns the CUDA context.

pycuda keeps a context stack per thread, aborts the process if a thread exits with a context pushed, and leaks
memory that another thread frees. So one thread allocates, uses and frees all GPU objects, and callers receive
only NumPy arrays.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, TypeAlias, TypeVar

import pycuda.driver as cuda

from rtfuse.errors import BackendError
from rtfuse.infer.network import BackendClosedError
from rtfuse.infer.overlap import DeviceTensorRef, PendingRun, RunnerInputs, resolve_to_host
from rtfuse.infer.trt.buffers import SLOT_COUNT, DoubleBuffer
from rtfuse.protocols import Tensors

_Result = TypeVar("_Result")
_OutputFuture: TypeAlias = "Future[Tensors]"
_JobQueue: TypeAlias = "SimpleQueue[tuple[Callable[[_InFlightFrames], Any], Future[Any]] | None]"


class GpuProgram(Protocol):
    """Work that needs the CUDA context. `close` releases all resources, even after a failed `open`."""

    backend: str

    def open(self) -> DoubleBuffer: ...

    def close(self) -> None: ...


class GpuThread:
    """Runs a `GpuProgram` on a dedicated thread. Any thread may call its methods."""

    def __init__(self, program: GpuProgram) -> None:
        self._jobs: _JobQueue = SimpleQueue()
        self._submit_lock = threading.Lock()
        self._last_future: _OutputFuture | None = None
        open_future: Future[None] = Future()
        # A daemon thread, so that an unclosed runner does not block exit. The finalizer still joins it.
        thread = threading.Thread(target=_serve_jobs, args=(program, open_future, self._jobs), daemon=True)
        thread.name = "rtfuse-gpu"
        thread.start()
        self._finalizer = weakref.finalize(self, _stop_thread, thread, self._jobs, self._submit_lock)
        try:
            open_future.result()
        except BaseException:
            self.close()
            raise
        self.backend = program.backend

    def run(self, inputs: Tensors) -> Tensors:
        self._last_future = None
        return self._call_on_gpu_thread(partial(_InFlightFrames.run, inputs=inputs))

    def start(self, inputs: RunnerInputs) -> PendingRun:
        last_future, self._last_future = self._last_future, None  # stays None if this call is interrupted
        device_inputs = {
            name: value.name
            for name, value in inputs.items()
            if isinstance(value, DeviceTensorRef) and last_future and value.source.handle is last_future
        }
        host_inputs = resolve_to_host(
            {name: value for name, value in inputs.items() if name not in device_inputs}
        )
        future = self._last_future = self._call_on_gpu_thread(
            partial(_InFlightFrames.start, inputs=host_inputs, device_inputs=device_inputs)
        )
        return PendingRun(partial(self._wait_for_outputs, future), future)

    def close(self) -> None:
        self._finalizer()

    def _wait_for_outputs(self, future: _OutputFuture) -> Tensors:
        with suppress(BackendClosedError):  # closing completes every pending frame
            self._call_on_gpu_thread(partial(_InFlightFrames.finish, target_future=future))
        return future.result()

    def _call_on_gpu_thread(self, job: Callable[[_InFlightFrames], _Result]) -> _Result:
        reply: Future[_Result] = Future()
        with self._submit_lock:
            if not self._finalizer.alive:
                raise BackendClosedError
            self._jobs.put((job, reply))
        return reply.result()


class _InFlightFrames:
    """The frames in flight, oldest first. Each is downloaded before its slot is reused or freed."""

    def __init__(self, buffers: DoubleBuffer) -> None:
        self._buffers = buffers
        self._pending_frames: deque[tuple[_OutputFuture, int]] = deque()

    def run(self, inputs: Tensors) -> Tensors:
        self.finish()
        return self._buffers.run(inputs)

    def start(self, inputs: Tensors, device_inputs: Mapping[str, str]) -> _OutputFuture:
        if len(self._pending_frames) == SLOT_COUNT:
            self._finish_oldest()
        future: _OutputFuture = Future()
        self._pending_frames.append((future, self._buffers.start(inputs, device_inputs)))
        return future

    def finish(self, target_future: _OutputFuture | None = None) -> None:
        while self._pending_frames and not (target_future and target_future.done()):
            self._finish_oldest()

    def close(self) -> None:
        self.finish()
        self._buffers.synchronize_streams()
        del self._buffers  # while the context is still pushed

    def _finish_oldest(self) -> None:
        future, slot_index = self._pending_frames.popleft()
        with _forward_errors(future):
            future.set_result(self._buffers.finish(slot_index))


def _stop_thread(thread: threading.Thread, jobs: _JobQueue, submit_lock: threading.Lock) -> None:
    with submit_lock:
        jobs.put(None)
    if thread is not threading.current_thread():  # a finalizer can run on any thread
        thread.join()


def _serve_jobs(program: GpuProgram, open_future: Future[None], jobs: _JobQueue) -> None:
    with ExitStack() as resources:
        with _forward_errors(open_future):
            context = cuda.Device(0).retain_primary_context()  # the one that TensorRT uses too
            resources.callback(context.detach)
            context.push()
            resources.callback(context.pop)
            resources.callback(program.close)
            frames = resources.enter_context(closing(_InFlightFrames(program.open())))
            open_future.set_result(None)
        while request := jobs.get():
            job, reply = request
            with _forward_errors(reply):
                reply.set_result(job(frames))


@contextmanager
def _forward_errors(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    # Expected errors are re-created without a traceback, which would reference GPU objects and let the
    # calling thread free them.
    except cuda.Error as error:
        future.set_exception(BackendError(f"CUDA failed: {error}"))
    except BackendError as error:
        future.set_exception(BackendError(str(error)))
    except Exception as error:
        future.set_exception(error)
