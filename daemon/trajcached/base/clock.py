"""The time of day, by which results lapse and branches expire. It is read here alone, so that tests can set it.

File times come from the kernel's clock, and waits are measured by the monotonic one.
"""

import time

SECOND_NS = 10**9
DAY_NS = 86_400 * SECOND_NS

now_ns = time.time_ns
