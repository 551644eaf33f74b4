"""`trajcached`, with its time of day moved on by the nanoseconds in the file that the first argument names."""

import mmap
import sys
import time

from trajcached.base import clock
from trajcached.main import main

with open(sys.argv.pop(1), "rb") as file:
    offset = memoryview(mmap.mmap(file.fileno(), 8, prot=mmap.PROT_READ)).cast("q")
clock.now_ns = lambda: time.time_ns() + offset[0]
main()
