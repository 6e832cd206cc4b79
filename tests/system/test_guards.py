import random
import signal
import threading

import pytest

from memferry.system.guards import Guarded


@pytest.fixture
def alarm_interrupts():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


def test_a_real_signal_never_leaves_the_lock_held(alarm_interrupts):
    lock, delays = threading.Lock(), random.Random(0)

    def spin():
        signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-4))
        while True:
            with Guarded(lock):
                assert lock.locked()

    for _ in range(500):
        with pytest.raises(KeyboardInterrupt):
            spin()
        assert not lock.locked()
