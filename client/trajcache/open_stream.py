"""One `Pipe` call, kept open between requests. It saves the set-up of a call, which is most of a hit's time."""

import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from trajcache.errors import Unavailable
from trajcache.v1 import trajcache_pb2 as pb


class OpenStream:
    """For one thread at a time. It ends when it is dropped."""

    def __init__(self, open_call: Callable[[Iterator[bytes]], Any]) -> None:
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        self.call = open_call(iter(self._requests.get, None))
        weakref.finalize(self, self._requests.put, None)

    def ask(self, request: pb.PipeRequest) -> list[pb.PipeResponse]:
        self._requests.put(request.SerializeToString())
        responses = []
        for data in self.call:
            responses.append(response := pb.PipeResponse.FromString(data))
            if not response.HasField("exec") or response.exec.HasField("result"):
                return responses
        raise Unavailable("the daemon did not finish the call: it is stopping")
