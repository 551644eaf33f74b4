"""Name, reuse, branch and mount the sandbox states of agent rollouts.

The public names load on first use, so the daemon can import one module of this package without gRPC.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from trajcache.client.aio import AsyncBranch as AsyncBranch
    from trajcache.client.aio import AsyncClient as AsyncClient
    from trajcache.client.aio import AsyncMount as AsyncMount
    from trajcache.client.blocking import Client as Client
    from trajcache.client.branches import Branch as Branch
    from trajcache.client.branches import Branches as Branches
    from trajcache.client.mounts import Mount as Mount
    from trajcache.client.options import StepOptions as StepOptions
    from trajcache.client.options import Target as Target
    from trajcache.client.results import Lookup as Lookup
    from trajcache.client.results import Realized as Realized
    from trajcache.client.results import Result as Result
    from trajcache.client.results import StepFailed as StepFailed
    from trajcache.errors import Damaged as Damaged
    from trajcache.errors import Forbidden as Forbidden
    from trajcache.errors import InvalidInput as InvalidInput
    from trajcache.errors import LimitExceeded as LimitExceeded
    from trajcache.errors import NotFound as NotFound
    from trajcache.errors import Refused as Refused
    from trajcache.errors import TrajCacheError as TrajCacheError
    from trajcache.errors import Unavailable as Unavailable
    from trajcache.names import BranchId as BranchId
    from trajcache.names import ContentName as ContentName
    from trajcache.names import ProvenanceName as ProvenanceName
    from trajcache.names import StateId as StateId
    from trajcache.recipe import Recipe as Recipe

_NAMES = {
    "client.aio": "AsyncBranch AsyncClient AsyncMount",
    "client.blocking": "Client",
    "errors": "Damaged Forbidden InvalidInput LimitExceeded NotFound Refused TrajCacheError Unavailable",
    "client.branches": "Branch Branches",
    "client.mounts": "Mount",
    "names": "BranchId ContentName ProvenanceName StateId",
    "client.options": "StepOptions Target",
    "recipe": "Recipe",
    "client.results": "Lookup Realized Result StepFailed",
}
_MODULE_OF = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'trajcache' has no attribute {name!r}")
        return getattr(import_module(f"trajcache.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


# grpcio's fork handlers restart its threads in a child, which crashes some that only wanted to run a program.
# Some releases read this when they are imported.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
