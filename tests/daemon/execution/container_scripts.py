"""Seeded shell steps whose output depends on neither chance, time, listing order nor inode details."""

import random
from typing import NamedTuple

_PROGRAMS = """bash sh cat chmod chown cp cut dd find flock grep head ipcmk ipcrm ipcs ln ls md5sum mkdir mkfifo mv
readlink rm rmdir sed setsid sleep sort stat tail tee touch true truncate wc"""
PROGRAMS = tuple(_PROGRAMS.split())
MEMORY_BYTES, PROCESSES = 96 << 20, 48
_PLACES = "/work /tmp"
# Sizes and link counts of folders are the filesystem's own affair.
CONTENTS = (
    f"find {_PLACES} /dev/shm -mindepth 1 \\( -type d -printf '%p %m %U\\n' -o -printf '%p %y %m %U %s %n %l\\n' \\)"
    f" | sort; find {_PLACES} /dev/shm -type f -exec md5sum {{}} + | sort"
)
TIMES = f"find {_PLACES} /run -printf '%p %y %m %U %T@\\n' | sort; find {_PLACES} -type f -exec md5sum {{}} + | sort"

_STRETCH = 15
_FILES = ("a", "b", "d/c", "d/e/f", "/tmp/t", "/dev/shm/s")
_EDITS = (
    "echo {n} >{f}",
    "echo {n} >>{f}",
    "sed -i s/1/2/ {f}",
    "cp -p {f} {g}",
    "mv {f} {g}",
    "rm -f {f}",
    "ln -f {f} {g}",
    "ln -sfn {f} link; cat link",
    "chmod 7{n}0 {f}",
    "chown {n}:{n} {f}",
    "truncate -s {n}00000 {f}",
    "echo {n} | dd of={f} bs=1 seek={n}0000 conv=notrunc status=none",
    "mkdir -p d/e",
    "rm -r d/e",
    "rm -rf moved; mv d moved; mkdir -p d/e",
    "rm -r d; mv moved d",
    "touch d/passing; rm d/passing",
    "touch -d @{n}000 {f}",
)
_READS = (
    "cat {f} | md5sum",
    "stat -c '%a %h %s %u' {f}",
    "cat /etc/hosts | grep -c added",
    "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null",
    "ipcs -m | grep -c 0x",
    "flock -n /run/lock true",
    "[ $$ -gt $(cat /run/pid) ] && echo rising; kill -0 $(cat /run/pid) 2>/dev/null || echo gone",
    CONTENTS,
)
_OTHERS = (
    "echo $$ >/run/pid",
    "echo '127.0.0.{n} added' >>/etc/hosts",
    "(head -c 200M /dev/zero | tail) 2>/dev/null; echo child $?",
    "sh -c 'for i in 1 2 3 4 5 6 7 8; do for j in 1 2 3 4 5 6 7 8; do sleep 600 & echo $!; done; done' "
    ">/run/many 2>/dev/null; echo $?; for p in $(</run/many); do kill $p; done; "
    "for p in $(</run/many); do while kill -0 $p 2>/dev/null; do :; done; done; rm /run/many",
    "echo {n} >{f}; exit {n}",
    "echo {n} >{f}; kill -TERM $$",
)
# A job does what it is told through a pipe. It holds a lock, and a file that may be moved or removed under it.
_START_JOB = (
    "mkfifo /run/in{j} /run/out{j}; {how} bash -c 'exec 3>>{f} 4<>/run/in{j} 5<>/run/out{j} 6>/run/lock; flock -s 6; "
    'echo $$ >/run/job{j}; echo >&5; while read -r -u4 line; do eval "$line" 2>/dev/null; echo $? >&5; done\' '
    "</dev/null >/dev/null 2>&1 & read </run/out{j}"
)
_TELL_JOB = "echo '{order}' >/run/in{j}"
_HEAR_JOB = "head -1 /run/out{j}"
_END_JOB = (
    "echo exit >/run/in{j}; while kill -0 $(</run/job{j}) 2>/dev/null; do :; done; rm /run/{{in,out,job}}{j}"
)


class Step(NamedTuple):
    """`is_settled` says that no process writes once it has ended."""

    script: str
    is_settled: bool = True


def steps(seed: int, count: int) -> list[Step]:
    rng, jobs = random.Random(seed), set()
    made = [Step("mkdir -p d/e; echo 1 >a; echo 2 >d/c; echo 1 >/run/pid; touch /run/lock")]

    def filled(template: str, **more: object) -> str:
        first, second = rng.sample(_FILES, 2)
        return template.format(**{"f": first, "g": second, "n": rng.randint(1, 3)} | more)

    while len(made) < count:
        roll, job = rng.random(), rng.randint(1, 2)
        # Stretches with and without processes take turns, since only one without can have hits or be closed.
        may_be_live = len(made) // _STRETCH % 2
        if jobs and not may_be_live:
            made.append(Step(filled(_END_JOB, j=jobs.pop()) + "; ipcrm -a"))
        elif may_be_live and job not in jobs and (roll > 0.9 or not jobs):
            jobs.add(job)
            held = rng.choice(("a", "b", "/tmp/t", "/dev/shm/s"))
            made.append(Step(filled(_START_JOB, j=job, f=held, how=rng.choice(("", "setsid")))))
        elif roll < 0.35:
            made.append(Step("; ".join(filled(rng.choice(_EDITS)) for _ in range(rng.randint(1, 3)))))
        elif roll < 0.55:
            read = rng.choice(_READS)
            made.append(Step(read if read is CONTENTS else filled(read)))
        elif roll < 0.7:
            made.append(Step(filled(rng.choice(_OTHERS))))
        elif roll < 0.75:
            made += [Step("echo >older"), Step("echo >newer; [ newer -nt older ]")]
        elif job in jobs and roll < 0.97:
            order = filled(rng.choice((*_EDITS, *["echo {n} >&3"] * 6)))
            made += [Step(filled(_TELL_JOB, j=job, order=order), False), Step(filled(_HEAR_JOB, j=job))]
        elif jobs:
            made.append(Step("ipcmk -M 4096 >/dev/null"))
        elif roll > 0.9:
            made.append(
                Step("rm -f /dev/shm/*; grep -v added /etc/hosts >/run/hosts; cat /run/hosts >/etc/hosts")
            )
    return [*made, Step(CONTENTS)]
