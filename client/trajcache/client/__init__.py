"""The clients. Import them from `trajcache`; nothing loads here, so that `trajctl` pays only for what it uses.

`blocking` has `Client`, which inherits calls from `files`, `steps`, `branches`, `mounts` and `auditing`, and `aio`
wraps it. `services` has the daemon's further services. `options` is what callers pass in, and `results` is what they
get back.
"""
