"""Errors as gRPC statuses."""

import errno
import logging
from typing import NoReturn

import grpc

from trajcache.errors import LimitExceeded, TrajCacheError
from trajcache.v1 import trajcache_pb2 as pb

_log = logging.getLogger(__name__)
# gRPC rejects a status above 8 KB, and escaping can make each character twelve bytes.
_MOST_CHARACTERS = 600


def failure_of(error: Exception) -> pb.Failure:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = LimitExceeded(f"the store's disk is full: {error.strerror}")
    if not isinstance(error, TrajCacheError):
        _log.error("a call failed", exc_info=error)
        error = TrajCacheError(f"internal error ({type(error).__name__}); the daemon's log has the details")
    message = str(error)[:_MOST_CHARACTERS].encode(errors="backslashreplace").decode()
    return pb.Failure(code=error.code, message=message)


def abort(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    if isinstance(error, grpc.RpcError):
        raise error  # the client has gone
    failure = failure_of(error)
    context.abort(grpc.StatusCode[failure.code], failure.message)
