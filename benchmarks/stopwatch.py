"""Run a command, and print its seconds and its peak memory in MB.

A child's peak memory starts at its parent's, so the parent has to be a process as small as this one.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10))
    sys.exit(status)
