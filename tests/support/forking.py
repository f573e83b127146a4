"""Runs an async function in a forked child of the test's own process."""

import os
import signal
import threading
import traceback
import warnings

import trio


def in_a_fork(function):
    """Fork a child that runs an async function and exits with 1 if it fails. Returns its id."""

    def run():
        try:
            signal.set_wakeup_fd(-1)
            trio.run(function)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)

    def fork():
        # Fork from another thread, since a child of Trio's thread could not start Trio again.
        if not (pid := os.fork()):
            run()
        pids.append(pid)

    # Python 3.12 warns of any fork beside threads.
    warnings.simplefilter("ignore", DeprecationWarning)
    pids = []
    thread = threading.Thread(target=fork)
    thread.start()
    thread.join()
    return pids[0]


async def status_of(pid):
    return (await trio.to_thread.run_sync(os.waitpid, pid, 0))[1]
