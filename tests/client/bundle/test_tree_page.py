"""The tree page, in a real browser."""

import re

import pytest

from tests.browser import Browser
from tests.client.bundle.histories import HOSTILE, Past
from tests.support import eventually
from trajcache.records import Outcome, Reward, VerifierResult
from trajcache.tree import html_page, read_tree
from trajcache.tree.lanes import short

REWARDS = ["0.25", "0.95", "0", "0.99996", "-1", "0.30000000000000004", "0.9", "0.5"]
CHECKS = ["fail-to-pass", "pass-to-pass", "lint", "types"]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


def page_of(past, branch):
    return html_page(read_tree(past.family(branch, patches=True)))


def group():
    """Eight rollouts of different lengths, with four verifiers and two rewards each."""
    past = Past()
    branches = past.fork(n=8, state=past.state({b"/a.py": "one\ntwo\n"}))
    for row, (branch, reward) in enumerate(zip(branches, REWARDS, strict=True)):
        past.step(branch, f"edit {row}", b"edited\n" * 300, {b"/a.py": f"one\n{row}\n"})
        checked = past.verify(branch, "fail")
        past.step(
            branch, "pytest", b"line\n" * 400 + (b"1 \x1b[31mFAI\x1b[0mLED\n" if row in (2, 6) else b"")
        )
        past.add(branch, Reward("progress", "1", 0.125, (checked,), per_step=True))
        for number in range(9 + row % 3):
            past.step(branch, f"look {number}")
        past.add(branch, Outcome("submitted", "agent"))
        passed = [float(reward) > least for least in (0.9, 0.4, 0, -1)]
        sources = tuple(
            past.add(branch, VerifierResult(name, "1", "holds", "pass" if ok else "fail"))
            for name, ok in zip(CHECKS, passed, strict=True)
        )
        past.add(branch, Reward("brevity", "1", row, sources))
        past.add(branch, Reward("resolved", "1", float(reward), sources))
    return branches, page_of(past, branches[0])


@pytest.fixture(scope="module")
def eight():
    return group()


def test_every_reward_policy_and_name_can_be_read_wherever_the_keys_lead(browser, eight):
    branches, html = eight
    page = browser.open(html)
    for keys in [], ["ArrowRight"] * 20, ["ArrowDown", "End"]:
        page.press(*keys)
        assert page.readable(".value") == [f"★ {reward}" for reward in REWARDS]
        assert page.readable(".policy") == ["resolved"] * 8
        assert page.readable(".name") == list(map(short, branches))
        assert len(page.readable(".selected code")) == 1
    assert page.readable(".end:has(.pass):not(:has(.check)) .mark")[:5] == [
        *(f"✓ {name}" for name in CHECKS),
        "submitted",
    ]
    assert page.texts("aside .reward") == ["★ 1 brevity", "★ 0.95 resolved"]


def test_the_reader_can_go_to_the_best_by_any_policy(browser, eight):
    page = browser.open(eight[1])
    page.click("#best")
    assert page.texts(".chosen .value") == page.texts(".best .value") == ["★ 0.99996"]
    page.click("#next")
    page.press("n")
    assert page.texts(".chosen .value") == ["★ 0.9"]
    page.each("#policy", "{ e.value = 'brevity'; e.dispatchEvent(new Event('change')); }")
    page.press("b")
    assert page.texts(".chosen .score > *") == ["★ 7", "brevity", "+1 more"]


def test_step_rewards_and_failed_checks_look_different(browser, eight):
    page = browser.open(eight[1])
    assert page.readable(".cell .mark") == ["✗ 1", "◆ 0.125"] * 8
    colours = page.each(".cell .mark", "getComputedStyle(e).backgroundColor")
    assert colours[0] != colours[1]


def test_the_panel_opens_at_its_top_with_a_patch_and_a_target_to_copy(browser, eight):
    branches, html = eight
    page = browser.open(html, size=(1400, 600))
    assert page.each("aside", "{ e.scrollTop = 200; return e.scrollTop; }")[0] > 50
    page.press("ArrowDown")
    assert page.readable("h2") == [f"Step 1 of {short(branches[1])}"]
    assert page.readable(".patch span") == ["@@ -1,2 +1,2 @@\n", " one\n", "-two\n", "+1\n"]
    page.click("#copy")
    eventually(lambda: page.texts("#copy") == ["Copied"], "it is copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"{branches[1]}@1"


def lightness(colour):
    red, green, blue = map(float, re.findall(r"[\d.]+", colour)[:3])
    return (0.21 * red + 0.72 * green + 0.07 * blue) / (255 if colour.startswith("rgb") else 1)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_search_ignores_colours_goes_to_the_word_and_matches_stand_out(browser, eight, scheme):
    page = browser.open(eight[1], scheme=scheme)
    page.type("#search", "1 failed")
    assert page.texts("#found") == ["Found in 2 steps. Enter goes to the next."]
    for reward in "0", "0.9", "0":
        page.press("Enter")
        assert page.texts(".chosen .value") == [f"★ {reward}"] and page.readable("mark") == ["1 FAILED"]
    assert set(page.each(".cell:not(.match) code", "getComputedStyle(e).opacity")) == {"0.4"}
    ring = page.each(".match", "getComputedStyle(e).boxShadow")[0]
    ground = page.each("body", "getComputedStyle(e).backgroundColor")[0]
    assert abs(lightness(ring) - lightness(ground)) > 0.3 and (lightness(ground) < 0.2) == (scheme == "dark")


def test_the_page_says_when_output_was_cut(browser, past):
    branch = past.fork()
    past.step(branch, "make", b"x" * 50_000 + b"needle(" + b"x" * 50_000)
    page = browser.open(page_of(past, branch))
    page.type("#search", "needle(")
    assert page.readable("#found") == ["Found in 0 steps. In 1 step, some text was cut and is not searched."]
    assert page.readable("aside .cut")[0].endswith(f"trajctl show {branch}@1")


def test_a_rollout_with_no_step_of_its_own_can_be_the_best(browser, past):
    trunk = past.fork()
    past.step(trunk, "make")
    fork = past.fork(trunk)
    past.add(fork, Reward("r", "1", 1, (past.verify(fork, "fail", b"why it failed"),)))
    page = browser.open(page_of(past, trunk))
    page.press("b")
    assert page.texts("h2") == [f"{short(fork)} took no step"] and page.texts(".chosen .value") == ["★ 1"]
    assert page.readable("aside pre") == ["why it failed"]


def test_hostile_text_stays_text(browser, hostile):
    page = browser.open(html_page(read_tree(hostile)))
    page.type("#search", "<img")
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\x9b", "\\x9b").replace("\u202e", "\\u202e")
    assert page.texts("pre:not(.patch)")[:4] == [shown + ".", shown, shown + "\\xff", shown]
    assert f"+{shown}\n" in page.texts(".patch span") and f"+ {shown}" in page.texts("li")
    assert page.texts(".value") == [f"★ {shown}"] and page.texts("option") == [shown]
    assert (len(page.texts("script")), page.texts("img")) == (2, [])
    assert page.texts("title")[0].startswith("Rollout tree b-")


def test_only_what_is_in_view_is_drawn_and_a_link_leads_to_a_step(browser, past):
    branches = past.fork(n=60)
    for row, branch in enumerate(branches):
        for number in range(30):
            past.step(branch, f"work {row}.{number}", writes={b"/f": "same" if number == 29 else f"{row}"})
    page = browser.open(page_of(past, branches[0]), "#50.29")
    assert "work 50.29" in page.readable("code") and len(page.texts("code")) < 200
    assert short(branches[50]) in page.readable(".name") and len(page.texts(".name")) < 20
    assert "Same files, by another route" in page.texts("h3") and "= A" in page.texts(".meeting")
