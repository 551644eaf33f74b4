import json

import click

from tests.client.bundle.histories import transcript
from trajcache import bundle as bundles
from trajcache.tree import read_tree, terminal_lines


def text_of(bundle):
    return click.unstyle("\n".join(terminal_lines(read_tree(bundle))))


def test_the_terminal_shows_forks_hits_times_files_and_rewards(judged):
    trunk, good, bad = judged.trunk, judged.good, judged.bad
    assert text_of(judged.whole()).splitlines() == [
        f"{trunk[:8]}…0  3 branches · 4 steps · 3 executed in 1.5 s · 1 hit saved 500 ms · complete",
        f"└─ {trunk}  from {judged.base[:10]}",
        "   1   ran  500 ms  make deps  +1",
        f"   ├─ {good}  [agent: succeeded]  ★ 1",
        "   │  2   ran  500 ms  make test  exit 1",
        "   │  3   ran  500 ms  fix  +1  [tests: pass]",
        f"   └─ {bad}  [agent: succeeded]  ★ 0",
        "      2   hit  500 ms  make test  exit 1  [tests: fail]",
    ]


def test_siblings_converge_once_and_only_by_different_routes(past):
    one, two, three, four = past.fork(n=4)
    first = past.step(one, "sed", writes={b"/a": "1"})
    past.step(two, "ed", writes={b"/a": "1"})
    past.step(four, "ls")
    for branch in three, four:
        past.step(branch, "sed", hit=first)
    for branch in one, two:
        past.step(branch, "make", writes={b"/b": "1"})
    joins = [[cell.joins for cell in lane.cells] for lane in read_tree(past.family(one)).lanes]
    assert joins == [[None, None], [(0, 0), None], [None], [None, (0, 0)]]


def test_forks_of_forks_need_no_deep_stack_and_no_wide_lines(past):
    branch = first = past.fork()
    for _ in range(1500):
        past.step(branch, "go")
        branch = past.fork(branch)
    lines = text_of(past.family(first)).splitlines()
    assert len(lines) == 3002 and max(map(len, lines)) < 120


def test_an_imported_transcript_can_be_drawn():
    assert "3   ···          echo a\\necho b" in text_of(bundles.from_atif(json.dumps(transcript()).encode()))


def test_hostile_text_cannot_drive_a_terminal(hostile):
    lines = [click.unstyle(line) for line in terminal_lines(read_tree(hostile), 500)]
    assert all(line.isprintable() for line in lines) and "\\x1b[2J\\x9b\\u202e" in lines[2]
