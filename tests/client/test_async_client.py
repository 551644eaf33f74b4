import asyncio
import inspect
import subprocess
import sys
import threading

import pytest
import trio

from tests.client.client_support import long_sleep, running
from tests.support import eventually
from trajcache import AsyncBranch, AsyncClient, AsyncMount, Branch, Client, Mount, NotFound
from trajcache.client.services import OtherServices


@pytest.fixture
def aio(shared):
    client = AsyncClient(store=shared.connection.endpoint.store)
    yield client
    client.sync.close()


SERVICES = [name for name in vars(OtherServices) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("blocking", "awaited"),
    [
        (Client, AsyncClient),
        (Branch, AsyncBranch),
        (Mount, AsyncMount),
        *((type(getattr(Client(), name)), type(getattr(AsyncClient(), name))) for name in SERVICES),
    ],
)
def test_the_surface_is_the_same(blocking, awaited):
    def surface(kind):
        members = {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}
        return {
            name: callable(each) and list(inspect.signature(each).parameters)
            for name, each in members.items()
        }

    assert surface(blocking) == surface(awaited)


@pytest.mark.parametrize("run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"])
def test_a_rollout(aio, base, run):
    async def main():
        async with aio:
            (branch,) = await aio.branch(base)
            result = await branch.sh("echo made | tee file")
            async with (await branch.fork(2))[1] as fork, aio.mount(fork) as mount:
                assert (mount / "file").read_bytes() == result.stdout == b"made\n"
            assert [chunk async for chunk in aio.read_chunks(result, "file") if chunk] == [b"made\n"]
            assert await aio.mounts() == [] and (await aio.describe(fork)).branch.released
            with pytest.raises(NotFound):
                await aio.describe("no-such-tag")

    run(main)


async def until(probe, sleep):
    while not probe():
        await sleep(0.02)


def test_cancelling_ends_the_step(shared, aio, base):
    (branch,) = shared.branch(base)
    seconds = long_sleep()

    async def with_trio():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(aio.sh, branch, f"touch made; sleep {seconds}")
            await until(lambda: running(seconds), trio.sleep)
            nursery.cancel_scope.cancel()

    async def with_asyncio():
        task = asyncio.create_task(aio.realize({"base": base, "steps": [{"argv": ["sleep", seconds]}]}))
        await until(lambda: running(seconds), asyncio.sleep)
        task.cancel()

    for cancel in (lambda: trio.run(with_trio), lambda: asyncio.run(with_asyncio())):
        cancel()
        eventually(lambda: not running(seconds), "the step ends")
    assert branch.sh("ls").stdout == b"src\nunique\n"


def test_hundreds_of_calls_wait_at_once(shared, aio, base):
    """Each call is held in its callback until all 200 are there."""
    barrier = threading.Barrier(200, timeout=120)
    shared.exec(base, ["echo", "x"], reuse="first")

    async def main():
        steps = (
            aio.exec(base, ["echo", "x"], reuse="first", on_output=lambda *_: barrier.wait())
            for _ in range(200)
        )
        return await asyncio.gather(*steps)

    assert {(result.status, result.stdout) for result in asyncio.run(main())} == {("hit", b"x\n")}


def test_a_program_ends_though_it_left_calls_open(shared):
    program = """if True:
        import asyncio, sys, trajcache
        async def main():
            client = trajcache.AsyncClient(store=sys.argv[1])
            await client.lookup(await client.empty())
            async for event in client.events(follow=True):
                pass
        try:
            asyncio.run(asyncio.wait_for(main(), 0.5))
        except TimeoutError:
            print("ended")
    """
    done = subprocess.run(
        [sys.executable, "-c", program, shared.connection.endpoint.store], capture_output=True
    )
    assert (done.stdout, done.stderr, done.returncode) == (b"ended\n", b"", 0)
