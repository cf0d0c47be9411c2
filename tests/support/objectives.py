"""Objectives that other processes can import."""

import os
import signal
import sys
import time


def report_worker_state(params):
    return {"value": params["x"], "jax": "jax" in sys.modules, "began": time.time()}


def kill_process_at_zero(params):
    """Send SIGKILL to this process if x is 0; otherwise return after 0.2 seconds."""
    if params["x"] == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.2)
    return report_worker_state(params)
