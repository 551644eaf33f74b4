"""The clients. Import them from `trajcache`; nothing loads here, so that `trajctl` pays only for what it uses.

`blocking` has `Client`, with `files` as its other half, and `aio` wraps it. `services` has the daemon's further
services. `options` is what callers pass in, and `results` and `handles` are what they get back.
"""
