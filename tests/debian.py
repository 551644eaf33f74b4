"""A Debian root filesystem for tests. It needs only pytest, so it can be made while all else is installed."""

from pathlib import Path

from tests.adapters import outside
from tests.support import require_programs, require_root

_DEBIAN_PACKAGES = (
    "python3,python3-pip,python3-venv,git,make,gcc,libc6-dev,sqlite3,sudo,tmux,procps,attr,libcap2-bin,"
    "curl,ca-certificates"
)


def debian() -> Path:
    """A small Debian. Do not change it."""

    def make(rootfs: Path) -> None:
        require_programs("debootstrap")
        draft = rootfs.with_suffix(".draft")
        outside.run("rm", "-rf", "--one-file-system", draft)
        outside.run("debootstrap", "--variant=minbase", f"--include={_DEBIAN_PACKAGES}", "bookworm", draft)
        draft.rename(rootfs)

    require_root()
    return outside.made_once(outside.CACHE / "debian", make, "etc")


if __name__ == "__main__":
    debian()
