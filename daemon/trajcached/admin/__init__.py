"""What an operator watches.

`tally` counts events, `meter` times calls, `monitor` adds the present load, and `metrics` serves Prometheus.
"""
