import signal
import threading
from contextlib import suppress

import numpy as np
import pytest

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.lock import Lock


def hold(lock):
    with lock:
        pass


@pytest.mark.parametrize("use", [hold, Lock.is_free])
def test_an_interrupt_never_leaves_it_held(use):
    lock, previous = Lock(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 1e-4, 500):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    use(lock)
            assert not lock._is_owned()
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_it_excludes_other_threads_and_refuses_its_own():
    lock, seen = Lock(), []
    with lock:
        with pytest.raises(GcodecError, match="signal handler"):
            hold(lock)
        (other := threading.Thread(target=lambda: seen.append(lock.is_free()))).start()
        other.join()
    assert seen == [False] and lock.is_free()
