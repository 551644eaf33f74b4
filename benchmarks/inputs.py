"""What the benchmarks work on, made once per machine."""

from pathlib import Path

from benchmarks.harness import run
from tests.adapters import outside
from tests.debian import debian
from tests.support import eventually
from trajcache import Client


def image() -> Path:
    """Debian with compilers, Django's repository at /src, and a tar of its tests at /tests.tar."""
    folder, draft = outside.CACHE / "bench-image", outside.CACHE / "bench-image.draft"
    if not folder.exists():
        run("rm", "-rf", draft)
        run("cp", "-a", debian(), draft)
        run("find", draft / "dev", "-mindepth", "1", "-delete")  # ostree refuses device nodes
        run("cp", "-a", outside.django(), draft / "src")
        run("tar", "-cf", draft / "tests.tar", "-C", draft / "src", "tests", "docs")
        run("chroot", draft, "python3", "-m", "compileall", "-q", "/src/django", "/src/.deps")
        run("git", "-C", draft / "src", "status")
        draft.rename(folder)
    return folder


def many_files(folders: int, each: int) -> Path:
    """Small files, all different."""
    root = outside.CACHE / f"files-{folders}x{each}"
    if not root.exists():
        draft = root.with_suffix(".draft")
        for folder in range(folders):
            (draft / f"d{folder}").mkdir(parents=True, exist_ok=True)
            for file in range(each):
                (draft / f"d{folder}/file-{file}.txt").write_text(f"{folder} {file}\n")
        draft.rename(root)
    return root


def heat(client: Client, state: str) -> None:
    """Use a base until it has an anchor."""

    def is_anchored() -> bool:
        client.exec(state, ["true"], reuse="never")
        return b"anchor" in client.exec(state, ["cat", "/proc/self/mountinfo"], reuse="never").stdout

    eventually(is_anchored, "the base has an anchor")
