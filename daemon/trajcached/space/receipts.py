"""The objects that a receipt needs."""

from trajcache.history import Execution
from trajfs import reach
from trajfs.objects import Blob
from trajfs.reach import Ref


def output_refs(execution: Execution) -> list[Ref]:
    outputs = (execution.stdout, execution.stderr, execution.volatile)
    return [ref for output in outputs if output.blob for ref in reach.of_blob(Blob(output.blob, output.size))]
