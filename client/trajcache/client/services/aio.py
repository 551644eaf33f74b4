"""The daemon's other services, for `AsyncClient`."""

from trajcache.client.services.admin import Admin
from trajcache.client.services.fleet import Fleet
from trajcache.client.services.records import Records
from trajcache.client.services.space import Space
from trajcache.client.threads import Awaited, awaitable


class AsyncRecords(Awaited[Records]):
    add = awaitable(Records.add)
    run_verifier = awaitable(Records.run_verifier)
    list = awaitable(Records.list)


class AsyncAdmin(Awaited[Admin]):
    stats = awaitable(Admin.stats)
    rollout_stats = awaitable(Admin.rollout_stats)


class AsyncSpace(Awaited[Space]):
    usage = awaitable(Space.usage)
    holders = awaitable(Space.holders)
    gc = awaitable(Space.gc)
    pin = awaitable(Space.pin)
    unpin = awaitable(Space.unpin)
    pins = awaitable(Space.pins)
    remove = awaitable(Space.remove)
    compact = awaitable(Space.compact)
    fsck = awaitable(Space.fsck)
    inspect = awaitable(Space.inspect)
    read_object = awaitable(Space.read_object)


class AsyncFleet(Awaited[Fleet]):
    listing = awaitable(Fleet.listing)
    push = awaitable(Fleet.push)
    pull = awaitable(Fleet.pull)
    key = awaitable(Fleet.key)
    trust = awaitable(Fleet.trust)
    distrust = awaitable(Fleet.distrust)
    trusted = awaitable(Fleet.trusted)
    attach_memory = awaitable(Fleet.attach_memory)
    memory = awaitable(Fleet.memory)
    restore_memory = awaitable(Fleet.restore_memory)
