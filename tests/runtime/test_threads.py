from contextlib import closing

import pytest

from rtfuse.errors import RtfuseError
from rtfuse.runtime.alarms import AlarmTracker
from rtfuse.runtime.background import BackgroundExecutor
from rtfuse.runtime.threads import SinkThread
from tests.support.waiting import wait_until


class ReturningSink(SinkThread):
    def _run(self):
        return


def test_sink_thread_that_returns_early_is_a_failure():
    reporter = AlarmTracker()
    with ReturningSink("returning", reporter):
        assert "rtfuse-returning ended" in str(wait_until(lambda: reporter.failure))


@pytest.mark.parametrize("error_class", [SystemExit, KeyboardInterrupt, GeneratorExit])
def test_base_exception_in_background_job_is_raised_as_an_error(error_class):
    def raise_error():
        raise error_class

    reporter = AlarmTracker()
    with closing(BackgroundExecutor(True, reporter)) as executor:
        executor.submit(raise_error)
    with pytest.raises(RtfuseError, match=error_class.__name__):
        reporter.raise_failure()
