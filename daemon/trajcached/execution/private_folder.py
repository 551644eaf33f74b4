"""Each branch's writes into entropy regions. They are kept apart from the store, so that nothing can share them."""

from pathlib import Path

import msgspec

from trajcache.errors import Damaged, LimitExceeded
from trajcache.names import BranchId
from trajcached.tables.branches import Branch
from trajfs.host_files import replace_file
from trajfs.mounts import PrivateFiles

_decode = msgspec.msgpack.Decoder(PrivateFiles).decode


class PrivateFolder:
    """Every method blocks."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder

    def read(self, branch: Branch) -> PrivateFiles:
        branch_id = branch.record.id
        try:
            return _decode((self._folder / branch_id).read_bytes()) if branch.has_private else ()
        except (OSError, msgspec.DecodeError) as error:
            raise Damaged(
                f"what branch {branch_id} wrote into entropy regions cannot be read ({error}); "
                "fork it, or run `trajctl fsck --repair`, to go on without that"
            ) from error

    def write(self, branch_id: BranchId, files: PrivateFiles) -> None:
        try:
            replace_file(self._folder / branch_id, msgspec.msgpack.encode(files))
        except OSError as error:
            raise LimitExceeded(f"cannot write to {self._folder}: {error.strerror}") from error
