"""Small states with everything that could make a reader's output depend on more than its state."""

import os
import re
import shutil
import subprocess
from pathlib import Path

PROGRAMS = "bash dash cat head tail nl wc grep sed find ls sort uniq cut tr awk "
PROGRAMS += "diff od tac md5sum realpath date shuf nproc"

# Moves the time of day on by two hours, for the process that preloads it.
LATER = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t id, struct timespec *now) {
  int failed = syscall(SYS_clock_gettime, id, now);
  if (id == CLOCK_REALTIME) now->tv_sec += 7200;
  return failed;
}
time_t time(time_t *out) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return out ? *out = now.tv_sec : now.tv_sec;
}
int gettimeofday(struct timeval *restrict now, void *restrict zone) {
  now->tv_sec = time(0);
  return now->tv_usec = 0;
}
"""


def make_project(folder: Path) -> None:
    for name in ("src/deep", "traps", "dashes", "own"):
        (folder / name).mkdir(parents=True)
    (folder / "a.txt").write_text("".join(f"line {number}: x{number % 7}\n" for number in range(60)))
    (folder / "b.txt").write_text("date +%s%N\nx1\nx1\n")
    (folder / "src/main.py").write_text("def main():\n    return 1\n")
    (folder / "src/deep/c.txt").write_text("x3\n")
    (folder / "src/up").symlink_to("../a.txt")
    (folder / "dashes/-R").write_text("")
    shutil.copy(folder / "a.txt", folder / "dashes/lines")
    links = {
        "inside": "src/deep",
        "uuid": "/proc/sys/kernel/random/uuid",
        "kernel": "../../../proc/sys/kernel/random",
        "traps/status": "/proc/self/status",
        "traps/hop": "../uuid",
    }
    # Longer than the kernel follows, but `realpath` has no limit.
    links |= {f"own/far{hop}": f"far{hop + 1}" for hop in range(45)} | {"own/far45": "/proc/self"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (folder / "own/wc").write_text("#!/bin/sh\nexec date +%s%N\n")
    (folder / "own/wc").chmod(0o755)
    compiler = ["cc", "-shared", "-fPIC", "-o", folder / "own/later.so", "-xc", "-"]
    subprocess.run(compiler, input=LATER.encode(), check=True)


def make_image(root: Path) -> None:
    """The host's readers with their libraries, and the project in /testbed."""
    for name in ("usr/bin", "usr/local/bin", "proc", "sys", "dev", "tmp", "etc"):
        (root / name).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    programs = [shutil.which(name) for name in (*PROGRAMS.split(), "taskset")]
    for program in programs:
        shutil.copy(program, root / "usr/bin")
    (root / "usr/bin/sh").symlink_to("dash")
    loaded = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", loaded)):
        os.makedirs(root / os.path.dirname(library)[1:], exist_ok=True)
        shutil.copy(library, root / library[1:])
    make_project(root / "testbed")


def replace_programs(root: Path) -> None:
    programs = root / "usr/bin"
    shutil.copy(programs / "shuf", programs / "tac")
    (programs / "nl").unlink()
    (programs / "nl").symlink_to("shuf")
    shutil.copy(root / "testbed/own/wc", programs / "md5sum")
    shutil.copy(root / "testbed/own/wc", root / "usr/local/bin/cut")
