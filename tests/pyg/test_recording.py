import threading
import time
from concurrent.futures import ThreadPoolExecutor

from hetkern.pyg.recording import may_record


def test_a_busy_thread_forbids_a_capture_and_an_idle_worker_does_not():
    meeting = threading.Barrier(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (meeting.wait(), meeting.wait()))
        meeting.wait()
        while_busy = may_record()
        meeting.wait()
        deadline = time.monotonic() + 10
        while not may_record() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert may_record() and not while_busy
