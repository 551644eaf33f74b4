"""Modules that our libraries import but that no command of ours needs. They were a third of trajctl's start-up."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_UNUSED = ("asyncio", "grpc.aio", "google.protobuf.internal.python_message")


class _Deferred(ModuleType):
    """Loads the real module if anything is asked of it after all. importlib's LazyLoader does so on `import`."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


def defer_unused_modules() -> None:
    for name in _UNUSED:
        sys.modules.setdefault(name, _Deferred(name))
