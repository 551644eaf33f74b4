"""Started by the daemon, with the store's folder and two sockets: one for events, one for its requests."""

import logging
import os
import resource
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from trajfs.mounts.children import begin_child
from trajfs.mounts.protocol import (
    AddView,
    Freeze,
    Inspect,
    Reply,
    Request,
    Start,
    Thaw,
    decode_request,
    encode,
)
from trajfs.mounts.server import loop

sys.modules["trio"] = loop

import pyfuse3  # noqa: E402

from trajfs.mounts.server.writable import WritableView  # noqa: E402
from trajfs.mounts.server.writing import Filesystem  # noqa: E402


def _answer(filesystem: Filesystem, request: Request) -> Reply:
    reply = Reply()
    match request:
        case AddView():
            filesystem.add_view(request)
        case Inspect(names):
            for view in (filesystem.views[name.encode()] for name in names):
                reply.faults += view.faults
                if view.fault and (reply.fault is None or reply.fault.time_ns < view.fault.time_ns):
                    reply.fault = view.fault
                reply.entropy_reads += view.entropy_reads
                reply.requests += view.requests
                reply.nodes += len(view.changed) if isinstance(view, WritableView) else 0
        case Freeze(name, flushed, advanced):
            view = filesystem.views[name.encode()]
            assert isinstance(view, WritableView)
            if advanced:
                view.reported.clear()
            if view.mappable and not flushed:
                return Reply(unflushed=[f"{filesystem.door}-{id}" for id in view.mappable])
            reply = _answer(filesystem, Inspect([name]))
            reply.drafts = view.freeze()
        case Thaw(name):
            view = filesystem.views[name.encode()]
            assert isinstance(view, WritableView)
            view.thaw()
    return reply


def main() -> None:
    store, events = begin_child()
    requests = Connection(int(sys.argv[3]))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # It reports only replies that the kernel has stopped waiting for.
    logging.getLogger("pyfuse3").disabled = True
    start = decode_request(requests.recv_bytes())
    assert isinstance(start, Start)
    filesystem = Filesystem(store, events, start.disk, start.view)

    def serve_request() -> None:
        request = decode_request(requests.recv_bytes())
        try:
            data = encode(_answer(filesystem, request))
        except Exception as error:
            data = encode(Reply(error=repr(error)))
        requests.send_bytes(data)

    try:
        pyfuse3.init(filesystem, os.fsdecode(start.path), set(start.options))  # type: ignore[arg-type]
    except RuntimeError as error:
        requests.send_bytes(encode(Reply(error=str(error))))
        return
    requests.send_bytes(encode(Reply()))
    loop.watch(requests.fileno(), serve_request)
    loop.run(pyfuse3.main(min_tasks=1 << 30, max_tasks=1))


# The sockets close when the daemon goes.
with suppress(EOFError, ConnectionError):
    main()
