"""A worker thread with a bounded queue, and the policy for dropping encoded packets."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from typing import Generic, TypeVar

from rtfuse.frame import Packet
from rtfuse.protocols import Reporter
from rtfuse.runtime.threads import SinkThread

_Job = TypeVar("_Job")


class QueueWorker(SinkThread, Generic[_Job]):
    """Processes jobs in order, and drains the queue on closing.

    `capacity` bounds the total cost of the queued jobs, usually in bytes. An empty queue accepts a job of any
    cost. A subclass decides what to drop when the queue is full.
    """

    def __init__(self, name: str, reporter: Reporter, capacity: int) -> None:
        super().__init__(name, reporter)
        self._capacity = capacity
        self._jobs: deque[tuple[_Job, int]] = deque()
        self._queued_cost = 0

    def _has_capacity(self, cost: int) -> bool:
        return not self._jobs or self._queued_cost + cost <= self._capacity

    def _enqueue_job(self, job: _Job, cost: int) -> None:
        with self._condition:
            if not self._is_closing:
                self._jobs.append((job, cost))
                self._queued_cost += cost
                self._condition.notify()

    def _evict_oldest(self, cost: int) -> int:
        """Drop the oldest jobs until one of `cost` fits, and return the number dropped."""
        with self._condition:
            initial_count = len(self._jobs)
            while not self._has_capacity(cost):
                self._queued_cost -= self._jobs.popleft()[1]
            return initial_count - len(self._jobs)

    def _process_next_job(self) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: self._jobs or self._is_closing)
            if not self._jobs:
                return False
            job, cost = self._jobs.popleft()
            self._queued_cost -= cost
        self._process_job(job)
        return True

    def _run(self) -> None:
        try:
            while self._process_next_job():
                pass
        finally:
            self._finalize()

    @abstractmethod
    def _process_job(self, job: _Job, /) -> None: ...

    @abstractmethod
    def _finalize(self) -> None:
        """Release resources. Runs on the worker's thread after the last job."""


class KeyframeGate:
    """After a dropped packet, drops all packets until the next keyframe, since they cannot be decoded."""

    def __init__(self, reporter: Reporter, drop_reason: str) -> None:
        self.is_open = False
        self._reporter = reporter
        self._drop_reason = drop_reason
        self._has_opened = False

    def admit_packet(self, packet: Packet, has_capacity: bool) -> bool:
        """Return whether to forward `packet`. Packets before the first keyframe do not count as drops."""
        self.is_open = has_capacity and (self.is_open or packet.keyframe)
        self._has_opened |= self.is_open
        if self._has_opened and not self.is_open:
            self._reporter.count_drop(self._drop_reason)
        return self.is_open
