"""Rollouts on a Ray cluster: one daemon on each node, all sharing one remote and trusting each other."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import count, cycle
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trajcache.client.blocking import Client
from trajcache.client.branches import Branch
from trajcache.client.results import Realized
from trajcache.endpoint.locations import store_folder
from trajcache.errors import InvalidInput, TrajCacheError
from trajcache.names import StateId

T = TypeVar("T")

_SETTINGS_FILE = "ray.toml"


class _Keeper:
    """An actor that owns one daemon, and starts it again if it dies."""

    def __init__(self, folder: str | None, number: int, settings: str, env: dict[str, str]) -> None:
        self._store = Path(folder or f"{store_folder()}-ray").expanduser() / str(number)
        self._settings = settings
        os.environ.pop("TRAJCACHE_ADDRESS", None)
        os.environ.update(env, TRAJCACHE_CONFIG=str(self._store / _SETTINGS_FILE))
        self._client = Client(store=self._store)

    def start(self) -> str:
        # One that was left running would have the settings of an earlier fleet.
        self._client.shutdown()
        self._store.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self._store / _SETTINGS_FILE).write_text(self._settings)
        return self._client.fleet.key()

    def run(self, work: Callable[[Client], T]) -> T:
        return work(self._client)

    def address(self) -> str | None:
        self._client.fleet.trusted()
        return self._client.connection.endpoint.find()


def _roll_out(address: str, start: Any, rollout: Callable[[Branch, int], T], number: int) -> T:
    with Client(address) as client:
        state = client.realize(start).state if isinstance(start, Mapping) else start
        with client.branch(state)[0] as branch:
            return rollout(branch, number)


def _results(references: list[Any]) -> list[Any]:
    try:
        return ray.get(references)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, TrajCacheError) else error from None


class RayFleet:
    """Starts a daemon on every node that is alive now. Call `ray.init` first, and `close` or use `with`.

    The daemons push their results by themselves. `folder` holds their stores, which outlast the fleet.
    `settings` is more TOML for them, and `env` their variables, such as the remote's credentials.
    """

    def __init__(
        self,
        remote: str,
        *,
        folder: str | None = None,
        settings: str = "",
        env: Mapping[str, str] | None = None,
        daemons_per_node: int = 1,
    ) -> None:
        if not ray.is_initialized():
            raise InvalidInput("call ray.init before making a RayFleet")
        if daemons_per_node < 1:
            raise InvalidInput(f"daemons_per_node must be at least 1, not {daemons_per_node}")
        here = ray.get_runtime_context().get_node_id()
        nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        nodes.sort(key=lambda node: node["NodeID"] != here)
        nodes = [node for node in nodes for _ in range(daemons_per_node)]
        self._resources = [node["Resources"] for node in nodes]
        self._places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        keeper: Any = ray.remote(_Keeper)
        settings, variables = f"auto_push = true\n{settings}", {**(env or {}), "TRAJCACHE_REMOTE": remote}
        # Daemons that share a machine must not share a store.
        numbers: dict[str, Iterator[int]] = defaultdict(count)
        self._keepers = [
            keeper.options(num_cpus=0, max_concurrency=16, scheduling_strategy=place).remote(
                folder, next(numbers[node["NodeManagerHostname"]]), settings, variables
            )
            for node, place in zip(nodes, self._places, strict=True)
        ]
        try:
            keys = _results([each.start.remote() for each in self._keepers])
            self.on_each(lambda client: client.fleet.trust(*keys))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def on_each(self, work: Callable[[Client], T]) -> list[T]:
        """Call `work` with a client of each daemon, all at once."""
        return _results([keeper.run.remote(work) for keeper in self._keepers])

    def on_first(self, work: Callable[[Client], T]) -> T:
        """Call `work` with a client of the daemon on the caller's node."""
        result: T = _results([self._keepers[0].run.remote(work)])[0]
        return result

    def share(self, path: str | os.PathLike[str], **options: Any) -> StateId:
        """Import a folder, archive or image of the caller's node, and push it. Takes `import_path`'s options."""
        source = os.path.abspath(os.path.expanduser(path))
        return self.on_first(lambda client: client.fleet.push(client.import_path(source, **options)).state)

    def realize(self, recipe: Mapping[str, Any]) -> list[Realized]:
        """Realize a recipe on every daemon. Its base is a state id, as `share` returns."""
        return self.on_each(lambda client: client.realize(recipe))

    def rollouts(
        self, start: Mapping[str, Any] | str, rollout: Callable[[Branch, int], T], n: int, **options: Any
    ) -> list[T]:
        """Call `rollout(branch, number)` in `n` Ray tasks, each on a new branch of a recipe or a pushed state.

        The tasks are dealt out to the nodes in turn. `options` are Ray's, such as `num_gpus`.
        """
        needs = {
            "CPU": options.get("num_cpus", 1),
            "GPU": options.get("num_gpus", 0),
            **options.get("resources", {}),
        }
        addresses = _results([keeper.address.remote() for keeper in self._keepers])
        able = [
            (place, address)
            for place, address, has in zip(self._places, addresses, self._resources, strict=True)
            if all(has.get(name, 0) >= amount for name, amount in needs.items())
        ]
        if not able:
            raise InvalidInput(f"no node of the fleet has the resources {needs}")
        task: Any = ray.remote(_roll_out)
        return _results(
            [
                task.options(scheduling_strategy=place, **options).remote(address, start, rollout, number)
                for number, (place, address) in zip(range(n), cycle(able))
            ]
        )

    def close(self) -> None:
        """Stop the daemons, once they have pushed what they can."""
        keepers, self._keepers = self._keepers, []
        if stopping := [keeper.run.remote(Client.shutdown) for keeper in keepers]:
            ray.wait(stopping, num_returns=len(stopping))
        for keeper in keepers:
            ray.kill(keeper)
