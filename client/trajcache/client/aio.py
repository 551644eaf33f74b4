"""The client for asyncio and trio.

Each call runs the blocking client in a worker thread, of which there are as many as calls, so callbacks such as
`on_output` run there too. Cancelling a call cancels it in the daemon: a step ends, and its branch stays where it was.
"""

import os
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self

from trajcache.client.aio_processes import AsyncProcess, forwarding
from trajcache.client.blocking import Client
from trajcache.client.branches import Branch, Branches, BranchHandle
from trajcache.client.mounts import Mount, MountHandle
from trajcache.client.options import Target, Word
from trajcache.client.threads import (
    awaitable,
    awaitable_as,
    clean_up,
    completion,
    in_thread,
    iterable,
    workers,
)

if TYPE_CHECKING:
    from trajcache.client.services.aio import AsyncAdmin, AsyncFleet, AsyncRecords, AsyncSpace


def _async_branches(made: Branches[Branch]) -> Branches["AsyncBranch"]:
    client = made[0].client
    return Branches(made.response, lambda id: AsyncBranch(client.attach(id)))


class AsyncBranch(BranchHandle):
    def __init__(self, sync: Branch) -> None:
        self.sync = sync
        self.id = sync.id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await clean_up(self.sync.release)

    exec = awaitable(Branch.exec)
    sh = awaitable(Branch.sh)
    call = awaitable(Branch.call)
    start = awaitable_as(AsyncProcess, Branch.start)
    forward = forwarding(Branch.forward)
    fork = awaitable_as(_async_branches, Branch.fork)
    checkpoint = awaitable(Branch.checkpoint)
    head = awaitable(Branch.head)
    log = awaitable(Branch.log)
    files = awaitable(Branch.files)
    read_file = awaitable(Branch.read_file)
    write_file = awaitable(Branch.write_file)
    put = awaitable(Branch.put)
    get = awaitable(Branch.get)
    release = awaitable(Branch.release)


class AsyncMount(MountHandle):
    def __init__(self, sync: Mount) -> None:
        super().__init__(sync.info)
        self.sync = sync

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await clean_up(lambda: self.sync.__exit__(None, error, None))

    commit = awaitable(Mount.commit)
    unmount = awaitable(Mount.unmount)


class _Mounting:
    """Await it, or enter it with `async with`."""

    def __init__(self, mount: Callable[[], Mount]) -> None:
        self._mount = mount

    def __await__(self) -> Generator[Any, None, AsyncMount]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncMount:
        future = workers.submit(self._mount)
        try:
            await completion(future)
        except BaseException:
            # Nobody else will learn of this mount.
            workers.submit(lambda: future.result().unmount(discard=True))
            raise
        self._mounted = AsyncMount(future.result())
        return self._mounted

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await self._mounted.__aexit__(None, error, None)


class AsyncClient:
    """`Client`, with each method awaited. `events`, `verify` and the `_chunks` are read with `async for`."""

    sync: Client

    def __init__(
        self,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
        token: str | None = None,
        *,
        tls_ca: str | os.PathLike[str] | None = None,
        tls_cert: str | os.PathLike[str] | None = None,
        tls_key: str | os.PathLike[str] | None = None,
    ) -> None:
        self.sync = Client(address, store, token, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await clean_up(self.sync.close)

    @property
    def records(self) -> "AsyncRecords":
        from trajcache.client.services.aio import AsyncRecords

        return AsyncRecords(self.sync.records)

    @property
    def admin(self) -> "AsyncAdmin":
        from trajcache.client.services.aio import AsyncAdmin

        return AsyncAdmin(self.sync.admin)

    @property
    def space(self) -> "AsyncSpace":
        from trajcache.client.services.aio import AsyncSpace

        return AsyncSpace(self.sync.space)

    @property
    def fleet(self) -> "AsyncFleet":
        from trajcache.client.services.aio import AsyncFleet

        return AsyncFleet(self.sync.fleet)

    def attach(self, branch: Target) -> AsyncBranch:
        return AsyncBranch(self.sync.attach(branch))

    def mount(self, target: Target, path: Word | None = None, *, discard: bool = False) -> _Mounting:
        return _Mounting(lambda: self.sync.mount(target, path, discard=discard))

    async def mounts(self) -> list[AsyncMount]:
        return [AsyncMount(mount) for mount in await in_thread(self.sync.mounts)]

    branch = awaitable_as(_async_branches, Client.branch)
    events = iterable(Client.events)
    patch_chunks = iterable(Client.patch_chunks)
    read_chunks = iterable(Client.read_chunks)
    verify = iterable(Client.verify)
    import_path = awaitable(Client.import_path)
    import_image = awaitable(Client.import_image)
    build = awaitable(Client.build)
    empty = awaitable(Client.empty)
    declare_entropy = awaitable(Client.declare_entropy)
    name = awaitable(Client.name)
    explain = awaitable(Client.explain)
    lookup = awaitable(Client.lookup)
    lookup_many = awaitable(Client.lookup_many)
    lookup_step = awaitable(Client.lookup_step)
    realize = awaitable(Client.realize)
    exec = awaitable(Client.exec)
    sh = awaitable(Client.sh)
    call = awaitable(Client.call)
    start = awaitable_as(AsyncProcess, Client.start)
    forward = forwarding(Client.forward)
    output = awaitable(Client.output)
    interrupt = awaitable(Client.interrupt)
    checkpoint = awaitable(Client.checkpoint)
    release = awaitable(Client.release)
    commit = awaitable(Client.commit)
    commit_step = awaitable(Client.commit_step)
    unmount = awaitable(Client.unmount)
    put = awaitable(Client.put)
    write_files = awaitable(Client.write_files)
    write_file = awaitable(Client.write_file)
    get = awaitable(Client.get)
    read_file = awaitable(Client.read_file)
    stat = awaitable(Client.stat)
    ls = awaitable(Client.ls)
    diff = awaitable(Client.diff)
    patch = awaitable(Client.patch)
    export = awaitable(Client.export)
    describe = awaitable(Client.describe)
    log = awaitable(Client.log)
    branches = awaitable(Client.branches)
    jobs = awaitable(Client.jobs)
    tag = awaitable(Client.tag)
    untag = awaitable(Client.untag)
    tags = awaitable(Client.tags)
    toolbox = awaitable(Client.toolbox)
    quarantine = awaitable(Client.quarantine)
    shutdown = awaitable(Client.shutdown)
