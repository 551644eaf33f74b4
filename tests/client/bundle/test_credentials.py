import base64
import hashlib
import io
import json
import random
from unittest.mock import patch
from urllib.parse import quote, quote_plus

import pytest

from tests.client.bundle.histories import TRAIN, nodes_of, sh
from trajcache import bundle as bundles
from trajcache.actions import Action
from trajcache.bundle import step_nodes
from trajcache.bundle.credentials import Scrubber
from trajcache.bundle.formats import FORMATS
from trajcache.records import Binding, Decision, Outcome, Reward

SECRET = b"tr0ub4dor/horse+battery"


def everything(past, branch):
    """Every format. With no views, what the steps printed goes into the prompts that chat puts together."""
    explained = {record.step for record in past.records(branch) if record.kind == "decision"}
    past.step(branch, "a harmless step to train on")
    for step in past.taken[branch]:
        if step.index not in explained:
            past.add(
                branch, Decision(view="Go." if step.index == 1 else None, reply="On it."), step=step.index
            )
    past.add(branch, Decision(view="And now?", reply="Done.", steps=0), step=step.index + 1)
    bundle = past.of(branch, TRAIN)
    return b"".join(b"".join(bundles.convert(bundle, f, reconstruct_views=True)) for f in FORMATS)


def test_p26_a_credential_is_in_no_export_wherever_it_went(past):
    branch, text = past.fork(), SECRET.decode()
    past.step(branch, "cat notes", b"printed before it was passed: " + SECRET)
    action = Action(argv=(b"echo", SECRET), stdin=SECRET, env={b"DEPLOY_TOKEN": SECRET, b"LANG": b"C.UTF-8"})
    past.step(branch, action, b"\xff" + SECRET, {b"/" + SECRET: "1"}, err=SECRET)
    past.add(branch, Decision(text, [{"role": "user", "content": text}], message=text, caused_by=(text,)))
    past.add(branch, Binding({"task": {text: text}}))
    past.add(branch, Outcome(text, "agent", text, reason=text, evidence=(text,)))
    past.verify(branch, out=SECRET)
    exported = everything(past, branch)
    assert b"horse" not in exported and base64.b64encode(b"\xff" + SECRET) not in exported
    bundle = past.of(branch)
    assert nodes_of(bundle)[f"{branch}/2/admission"].payload["env"] == {
        "DEPLOY_TOKEN": "[REDACTED]",
        "LANG": "C.UTF-8",
    }
    assert f"{branch}/1/observation" in bundle.disclosure.redacted_fields


def test_a_secret_is_exported_as_its_name_and_its_gap_is_declared(past):
    branch = past.fork()
    past.step(branch, sh("echo $KEY", secrets={"KEY": b"keyed-hash"}), b"[secret]\n")
    bundle = past.of(branch)
    assert bundle.nodes[2].payload["secret_aliases"] == ["KEY"] and b"keyed" not in bundles.dumps(bundle)
    assert bundle.disclosure.redacted_fields == [f"{branch}/1/observation"]


@pytest.mark.parametrize(
    ("secret", "saved"),
    [
        *((SECRET, saved) for saved in (b"%s", b"//registry/:_auth=%s\n", b'{"auth":"%s"}', b"me pass %s")),
        (b"a-horse-7", b"origin https://%s@host/repo (fetch)"),
        (b"a-horse-7\n", b"%s"),
        (b"correct horse battery", b"first\n%s\nlast"),
        (b"correct horse battery", b"phrase: %s\n"),
    ],
)
def test_a_secret_that_one_step_saved_and_another_printed_is_masked(past, secret, saved):
    branch = past.fork()
    past.step(branch, sh("save", secrets={"KEY": past.hash_secret(secret)}))
    past.step(branch, "cat saved", saved % secret)
    assert b"horse" not in everything(past, branch)


@pytest.mark.parametrize("encoded", [SECRET, SECRET + b"\n", b"me:" + SECRET])
def test_a_secret_that_was_only_ever_printed_in_base64_is_masked(past, encoded):
    branch, printed = past.fork(), base64.b64encode(encoded)
    past.step(branch, sh("login", secrets={"KEY": past.hash_secret(SECRET)}), b'{"auth": "%s"}' % printed)
    assert printed[8:20] not in everything(past, branch)


@pytest.mark.parametrize("shown", ["output", "command", "path", "record"])
def test_a_secret_is_masked_before_the_step_that_is_given_it(past, shown):
    branch, secret = past.fork(), b"a-horse-7"
    past.step(
        branch,
        f"echo {secret.decode()}" if shown == "command" else "true",
        secret if shown == "output" else b"",
        {b"/workspace/" + secret: "1"} if shown == "path" else {},
    )
    past.add(branch, Decision(view=secret.decode() if shown == "record" else ""))
    past.verify(branch, action=sh("check", secrets={"KEY": past.hash_secret(secret)}))
    assert b"horse" not in everything(past, branch)


def test_a_record_cited_from_another_branch_does_not_bring_its_credentials(past):
    branch, other = past.fork(n=2)
    past.step(other, sh("save", env={b"TOKEN": SECRET}))
    past.add(branch, Reward("advantage", "1", 1, (past.verify(other, out=SECRET),)))
    assert b"horse" not in everything(past, branch)


def test_an_images_own_credential_is_masked(past):
    past.env = {b"NPM_AUTH": SECRET}
    branch = past.fork()
    past.step(branch, "echo $NPM_AUTH", SECRET)
    assert b"horse" not in everything(past, branch)


def test_a_credential_that_a_file_gave_away_is_masked_everywhere(past):
    branch = past.fork()
    past.step(branch, ". ./.env; echo $DB_PASSWORD", SECRET)
    past.step(branch, "cat .env", b"DB_PASSWORD=" + SECRET + b"\n")
    assert b"horse" not in everything(past, branch)


def test_entropy_is_masked_in_a_fork_too(past):
    machine, noise = b"0123456789abcdef0123456789abcdef", bytes(range(128, 160))
    parent = past.fork()
    past.seeded[parent] = [machine + b"\n", noise]
    past.step(parent, "cp /etc/machine-id copy; cat seed", noise + noise.hex().encode())
    fork = past.fork(parent)
    past.step(fork, "cat copy", machine + b" 01234567-89AB-CDEF-0123-456789ABCDEF")
    outputs = [node.payload["stdout"] for node in nodes_of(past.of(fork), "observation").values()]
    assert outputs == ["[REDACTED]", "[REDACTED] [REDACTED]"]


def test_a_cut_leaves_no_half_of_a_credential(past, monkeypatch):
    monkeypatch.setattr(step_nodes, "MAX_STREAM_BYTES", 40)
    branch = past.fork()
    past.step(branch, sh("x", env={b"TOKEN": SECRET}), b"." * 10 + SECRET + b"." * 100)
    assert b"tr0ub" not in everything(past, branch)


@pytest.mark.parametrize(
    "spelled",
    [SECRET.hex().encode(), quote(SECRET, safe="").encode()]
    + [base64.b64encode(b"user:"[:size] + SECRET + b"\n") for size in (3, 4, 5)],
)
def test_encoded_credentials_are_masked(spelled):
    scrubber = Scrubber()
    scrubber.learn_environment({b"API_KEY": SECRET})
    assert len(scrubber.mask_bytes(spelled).replace(b"[REDACTED]", b"")) < 14


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        *(
            (name, b"hunter-two", True)
            for name in (b"PGPASSWORD", b"HF_TOKEN", b"MYSQL_PWD", b"openai_api_key")
        ),
        (b"INNOCENT", b"q7Zk2mW9xB4nR8tL", True),
        (b"DATABASE_URL", b"postgres://app:hunter-22@db/app", True),
        (b"TOKENIZERS_PARALLELISM", b"false", False),
        (b"MAX_TOKENS", b"4096", False),
        (b"PWD", b"/workspace", False),
        (b"SSH_AUTH_SOCK", b"/tmp/agent.1", False),
        (b"BASE_COMMIT", b"9fceb02d0ae598e95dc970b74767f19372d61af8", False),
        (b"PYTHONPATH", b"/opt/python3.11/site-packages", False),
    ],
)
def test_which_variables_hold_credentials(name, value, masked):
    scrubber = Scrubber()
    scrubber.learn_environment({name: value})
    assert (scrubber.mask_bytes(value) != value) == masked


@pytest.mark.parametrize("padding", [b"", b" and so on" * 20])
@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        (b"", b"-----BEGIN EC " + b"PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY-----", b"\n"),
        (b"", b"AKIA" + b"A1" * 8, b" "),
        (b"token ", b"ghp_" + b"a1" * 18, b"."),
        (b"", b"sk-" + b"proj-" + b"a1" * 12, b" "),
        (b"", b"eyJ" + b"hbGciOiJI.eyJzdWIiOiIx.abc", b" "),
        (b"https://me:", b"letmein", b"@host/"),
        (b"curl -H 'Authorization: Bearer ", b"abcdef123456", b"'"),
        (b'export AWS_SECRET_ACCESS_KEY="', b"wJalr/K7", b'";'),
        (b"login --password ", b"swordf1sh", b" "),
        (b"aws_secret_access_key = ", b"wJalr/K7MDENG/bPxRfi", b"\n"),
        (b'{"apiKey": "', b"9f8e7d6c5b4a3210", b'"}'),
        (rb'"{\"client_secret\":\"', b"9f8e7d6c5b4a3210", rb'\"}"'),
        (b"{'DEPLOY_TOKEN': '", b"123e4567-e89b-12d3-a456-426614174a00", b"'}"),
        (b"  password: ", b"Xk29fLq7Tz81", b"\n"),
        (b"X-Api-Key: ", b"9f8e7d6c5b4a3210", b"\r\n"),
        (b"GET /feed?access_token=", b"9f8e7d6c5b4a3210", b"&page=2"),
    ],
)
def test_credentials_are_known_by_their_shape(before, secret, after, padding):
    assert (
        Scrubber().mask_bytes(before + secret + after + padding) == before + b"[REDACTED]" + after + padding
    )


@pytest.mark.parametrize(
    "text",
    [
        b"TOKEN=$OTHER make",
        b"connect(password=password)",
        b"User(password=self.password, name=name)",
        b"API_KEY = os.environ['API_KEY']",
        b"if TOKEN==other: task-management-system-overview-2",
        b"KEY=get_key()",
        b"https://host:8080/a@b",
        b"token = config.oauth2_access_token",
        b"token = base64urlEncode2(data)",
        b"secret: my-tls-secret-v2",
        b"private_key: /etc/ssl/v2/server.pem",
        b"cache_key: 9f8e7d6c5b4a3210",
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert Scrubber().mask_bytes(text) == text


def test_members_and_options_named_like_credentials_are_masked():
    decoding = {"api_key": "x", "max_tokens": 5, "eos_token": "</s>", "key": "Enter"}
    assert Scrubber().mask(decoding) == decoding | {"api_key": "[REDACTED]"}
    assert Scrubber().mask_argv([b"login", b"--password", b"plain"]) == ["login", "--password", "[REDACTED]"]


def test_the_search_for_many_values_agrees_with_a_plain_one():
    dice = random.Random(1)
    secrets = [hashlib.sha256(bytes([at])).hexdigest()[: dice.randint(6, 40)].encode() for at in range(200)]
    scrubber = Scrubber()
    for secret in secrets:
        scrubber.add(secret)
    for secret in secrets:
        before, after = (b"." * dice.randint(0, 17) for _ in range(2))
        assert scrubber.mask_bytes(before + secret + after) == before + b"[REDACTED]" + after
        assert scrubber.mask_bytes(before + secret[1:] + after) == before + secret[1:] + after


def test_a_value_shaped_like_our_bytes_is_changed_only_if_it_holds_a_credential():
    scrubber, harmless = Scrubber(), {"base64": "aGk="}
    scrubber.learn({"base64": base64.b64encode(b"\xff TOKEN=" + SECRET).decode()})
    assert scrubber.mask([harmless, SECRET.decode()]) == [harmless, "[REDACTED]"]


def test_a_masked_answer_inside_a_later_view_is_no_target(past):
    branch, view = past.fork(), [{"role": "user", "content": "Go."}]
    for answer in f"The key is {SECRET.decode()}.", "Done.":
        past.step(branch, sh("true", env={b"TOKEN": SECRET}))
        past.add(branch, Decision(view=view))
        view = [*view, {"role": "assistant", "content": answer}, {"role": "user", "content": "ok"}]
    past.add(branch, Decision(view=view, steps=0), step=3)
    (line,) = bundles.to_chat(past.of(branch, TRAIN))
    assert [message["weight"] for message in line["messages"] if "weight" in message] == [0, 1]
    assert [entry["target"] for entry in line["trajcache"]["transitions"]] == [False, True]


LONG_SECRET = hashlib.sha512().hexdigest().encode()


@pytest.mark.parametrize(
    "spelled",
    [
        base64.encodebytes(LONG_SECRET + b"\n"),
        base64.encodebytes(b"HOME=/root\n" * 6 + LONG_SECRET).replace(b"\n", b"\r\n")[82:],
        LONG_SECRET.hex("\n", -30).encode(),
    ],
    ids=["base64", "on a terminal", "xxd -p"],
)
def test_an_encoding_that_is_wrapped_into_lines_is_masked(spelled):
    scrubber = Scrubber()
    scrubber.learn_environment({b"API_KEY": LONG_SECRET})
    masked = scrubber.mask_bytes(b"w" * 76 + b"\n" + b"w" * 60 + spelled + b" after")
    before, after = masked.split(b"[REDACTED]")
    assert before.startswith(b"w" * 76 + b"\n" + b"w" * 60) and len(before) < 150
    assert after.endswith(b" after") and len(after) < 14


def test_a_secret_that_was_only_ever_printed_in_wrapped_base64_is_masked(past):
    branch, printed = past.fork(), base64.encodebytes(LONG_SECRET + b"\n")
    past.step(branch, sh("echo $KEY | base64", secrets={"KEY": past.hash_secret(LONG_SECRET)}), printed)
    assert printed[8:30] not in everything(past, branch)


@pytest.mark.parametrize(
    "spell",
    [
        quote,
        quote_plus,
        lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
        lambda text: text.encode().hex().upper(),
        lambda text: base64.urlsafe_b64encode(text.encode()).decode(),
    ],
)
def test_each_usual_dialect_of_an_encoding_is_masked(spell):
    scrubber, secret = Scrubber(), 'a/b+c "é" ???>>>12'
    scrubber.learn_environment({b"API_KEY": secret.encode()})
    assert len(scrubber.mask_text(spell(secret)).replace("[REDACTED]", "")) <= 3


def test_a_credential_among_variables_that_nul_bytes_divide_is_masked_everywhere(past):
    branch = past.fork()
    past.step(branch, "env -0", b"DB_PASSWORD=hunter-2\0HOME=/root\0")
    past.step(branch, "echo $DB_PASSWORD", b"hunter-2\n")
    past.step(branch, "cat /proc/7/cmdline", b"login\0--password\0hunter-3\0me\0")
    assert [node.payload["stdout"] for node in nodes_of(past.of(branch), "observation").values()] == [
        "DB_PASSWORD=[REDACTED]\0HOME=/root\0",
        "[REDACTED]\n",
        "login\0--password\0[REDACTED]\0me\0",
    ]


def test_the_lines_in_which_two_runs_differed_are_not_exported(client):
    """They are cut short, and may be another rollout's, so no credential in them can be recognized."""
    options = {"env": {"API_KEY": LONG_SECRET.decode()}, "reuse": "confirmed"}
    for branch in client.branch(client.empty(), 2):
        result = branch.sh("echo $(cat /proc/self/stat | cksum) $API_KEY", **options)
    assert LONG_SECRET[:20].decode() in result.reason
    client.export(branch, exported := io.BytesIO(), format="bundle")
    assert LONG_SECRET[:20] not in exported.getvalue() and b"stdout line 1" in exported.getvalue()


@pytest.mark.parametrize(
    ("content", "difference"),
    [("outputs", "stdout line 1 was 'private', then ''"), ("paths", "private differed")],
)
def test_redaction_reaches_what_a_reason_says_of_two_runs(past, content, difference):
    past.step(branch := past.fork(), "work")
    bundle = past.of(branch)
    (admission,) = nodes_of(bundle, "admission").values()
    admission.payload["reason"] = f"runs of this step have differed ({difference}), so only `first` reuses it"
    bundle.nodes[0].payload["inexact"] = f"step 1 differed when it was replayed ({difference})"
    assert b"private " not in (data := bundles.dumps(bundles.redact(bundle, content=[content])))
    assert b"'private'" not in data and b"so only `first`" in data


def test_redaction_learns_a_credential_from_another_producers_extension(past):
    past.step(branch := past.fork(), "cat notes", SECRET)
    bundle = past.of(branch)
    bundle.extensions["org.example/v1"] = {"api_key": SECRET.decode()}
    assert b"horse" not in bundles.dumps(bundles.redact(bundle))


def test_token_ids_go_when_only_an_extension_held_the_redacted_text(past):
    past.step(branch := past.fork(), "work")
    decision = past.add(branch, Decision(view="Go.", message="On it.", token_ids=(4712,)))
    bundle = past.of(branch)
    bundle.extensions["org.example/v1"] = {"reply": "Ask Ada."}
    assert nodes_of(bundles.redact(bundle, texts=["Ada"]))[decision].payload["tokens"] == "[REDACTED]"


@pytest.mark.parametrize("masked", ["step", "proposal", None])
def test_token_ids_go_with_a_masked_action_that_no_reply_holds(past, masked):
    branch, command = past.fork(), "export API_KEY=hunter2-hunter2"
    past.step(branch, command if masked == "step" else "true")
    proposal = {"proposal": {"command": command}, "steps": 0} if masked == "proposal" else {}
    decision = past.add(branch, Decision(view="Go.", message="On it.", token_ids=(4712,), **proposal))
    tokens = nodes_of(past.of(branch))[decision].payload["tokens"]
    assert tokens == ("[REDACTED]" if masked else {"token_ids": [4712]})


def test_a_text_that_recurs_is_searched_once_however_many_others_came_before():
    scrubber = Scrubber()
    scrubber.mask([f"id{number}" for number in range(25_000)])
    with patch.object(scrubber, "mask_bytes", wraps=scrubber.mask_bytes) as search:
        assert scrubber.mask(["role"] * 100) == ["role"] * 100
    assert search.call_count == 1
