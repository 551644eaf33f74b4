"""Real podman and bubblewrap on the daemon's mounts, with both drivers."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.daemons import BIN, Daemon, next_second
from tests.pages import blocks
from tests.podman_support import RUN_OPTIONS
from tests.support import CHECKOUT
from tests.unprivileged import USER, as_user, unprivileged, user_folder

EXAMPLES = CHECKOUT / "examples/containers"


@pytest.fixture
def tiny(client, tiny_rootfs):
    return client.import_path(tiny_rootfs, rootfs=True)


@pytest.fixture
def workspace(client, tmp_path):
    (tmp_path / "repo/shared").mkdir(parents=True)
    (tmp_path / "repo/shared").chmod(0o777)
    (tmp_path / "repo/note").write_text("hello\n")
    (tmp_path / "repo/private").touch(0o600)
    shutil.copy(shutil.which("id"), tmp_path / "repo/setuid-id")
    (tmp_path / "repo/setuid-id").chmod(0o4755)
    return client.import_path(tmp_path / "repo")


@pytest.fixture
def example(each_driver, podman):
    def run(script, *arguments, **env):
        limits = [option for option in RUN_OPTIONS if option.startswith("--ulimit")]
        env |= {"PODMAN": " ".join(podman.command), "PODMAN_OPTIONS": " ".join(limits)}
        command = [EXAMPLES / script, *arguments]
        return subprocess.run(command, env=each_driver.env | env, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def image_name(shared_daemons, podman, tiny_rootfs, tmp_path_factory):
    client, archive = shared_daemons("fuse").client(), tmp_path_factory.mktemp("image") / "image.tar"
    client.export(client.import_path(tiny_rootfs, rootfs=True), archive, format="oci")
    return podman("load", "-q", "-i", archive).split()[-1]


def changed(client, old, new):
    return {(change.kind, change.path.decode().lstrip("/")) for change in client.diff(old, new)}


@pytest.mark.parametrize(
    ("image", "options"),
    [
        ("tiny", []),
        ("tiny", ["--user=1234", "--passwd=false", "--tty"]),
        ("debian", []),
        ("debian", ["--user=games", "--read-only", "--tz=UTC"]),
    ],
    ids=str,
)
def test_a_container_that_runs_true_commits_to_its_starting_state(request, client, podman, image, options):
    state = request.getfixturevalue(image)
    with client.mount(state, discard=True) as mount:
        podman.run(*options, "--rootfs", mount, "true")
        after = mount.commit().state
    assert changed(client, state, after) == set()
    assert after == state


def test_only_what_the_container_wrote_is_committed(client, podman, tiny):
    with client.mount(tiny) as mount:
        podman.run(
            "--rootfs",
            mount,
            "sh",
            "-c",
            "echo x > /etc/mine; echo y > /etc/hosts; rm /bin/id; mkdir -m 777 /open",
        )
        first = mount.commit()
        podman.run(
            "--user=1234:99",
            "--passwd=false",
            "--rootfs",
            mount,
            "sh",
            "-c",
            "echo z > /open/theirs; ! echo > /etc/mine",
        )
        second = mount.commit()
    assert changed(client, tiny, first) == {
        ("added", "etc"),
        ("added", "etc/mine"),
        ("added", "open"),
        ("removed", "bin/id"),
    }
    assert changed(client, first, second) == {("added", "open/theirs")}
    written = client.stat(second, "/open/theirs")
    assert (written.uid, written.gid) == (1234, 99)
    assert client.exec(second, ["cat", "/etc/mine", "/open/theirs"]).stdout == b"x\nz\n"


def test_a_podman_loop_of_lookup_run_and_commit_gets_hits(client, example, tiny):
    tiny = client.declare_entropy(tiny, {"/etc/machine-id": "machine-id"})

    def rollout():
        first = example("podman-step.sh", tiny, "sh", "-c", "mkdir /app; echo 1 > /app/a; echo made")
        second = example("podman-step.sh", first.stdout.strip(), "sh", "-c", "cat /app/a > /app/b; exit 3")
        assert (first.returncode, second.returncode) == (0, 3), first.stderr + second.stderr
        assert first.stderr.endswith("made\n")
        next_second()  # runs confirm each other only from different seconds
        return [done.stderr.split()[0] for done in (first, second)], second.stdout.strip()

    statuses, states = zip(*(rollout() for _ in range(3)), strict=True)
    assert statuses == (["executed"] * 2, ["executed"] * 2, ["hit"] * 2)
    assert len(set(states)) == 1
    assert client.read_file(states[0], "/app/b") == b"1\n"
    assert not client.lookup_step(tiny, ["sh", "-c", "mkdir /app; echo 1 > /app/a; echo made"])
    assert example("podman-step.sh", tiny, "no-such-program").returncode == 127
    assert not [mount for mount in client.mounts() if mount.state == tiny]


def test_an_image_as_bubblewraps_root(client, tiny):
    with client.mount(tiny) as mount:
        bwrap = ["bwrap", "--unshare-all", "--bind", mount, "/", "--proc", "/proc", "--dev", "/dev"]
        subprocess.run([*bwrap, "/bin/true"], check=True)
        assert mount.commit().state == tiny
        subprocess.run([*bwrap, "/bin/mkdir", "/made"], check=True)
        assert changed(client, tiny, mount.commit()) == {("added", "made")}


@pytest.mark.parametrize("engine", ["bwrap", "podman"])
def test_a_workspace_as_a_bind_mount(client, example, workspace, image_name, engine):
    done = example(
        "bind-mount.sh", engine, workspace, "sh", "-c", "cat note > copy; rm note", IMAGE=image_name
    )
    assert done.returncode == 0, done.stderr
    assert changed(client, workspace, done.stdout.strip()) == {("added", "copy"), ("removed", "note")}
    assert example("bind-mount.sh", engine, workspace, "true", IMAGE=image_name).stdout.strip() == workspace


@pytest.mark.parametrize("engine", ["bwrap", "podman", "none"])
def test_another_user_gets_what_the_modes_allow_and_no_more(client, podman, workspace, image_name, engine):
    script = "cat note; echo theirs > shared/new; cat private || echo > note || echo denied; ./setuid-id -u"
    user = f"{USER.pw_uid}:{USER.pw_gid}"
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        with client.mount(workspace, Path(folder, "mount"), discard=True) as mount:
            if engine == "podman":
                bind = f"--mount=type=bind,source={mount},target=/w"
                output = podman.run(bind, f"--user={user}", "--workdir=/w", image_name, "sh", "-c", script)
            else:
                # Not the whole root, under which other tests' mounts come and go.
                shown = [
                    word
                    for path in ("/usr", "/bin", "/lib", "/lib64")
                    for word in ("--ro-bind-try", path, path)
                ]
                bwrap = ["bwrap", *shown, "--bind", mount, "/mnt", "--chdir", "/mnt"]
                command = [*(bwrap if engine == "bwrap" else []), "sh", "-c", script]
                output = subprocess.check_output(as_user(command), cwd=mount, text=True)
            after = mount.commit()
    assert output == f"hello\ndenied\n{USER.pw_uid}\n"
    assert changed(client, workspace, after) == {("added", "shared/new")}
    assert client.stat(after, "shared/new").uid == USER.pw_uid


def test_a_member_of_the_sockets_group_works_in_a_workspace_as_its_owner():
    with user_folder() as home, tempfile.TemporaryDirectory(prefix="tc-") as shared:
        os.chmod(shared, 0o755)
        with Daemon(config=f"listen = '{shared}/socket'\nsocket_group = {USER.pw_gid}") as daemon:
            env = daemon.env | {"TRAJCACHE_ADDRESS": f"unix:{shared}/socket", "HOME": str(home)}

            def as_member(script):
                return subprocess.check_output(as_user(["sh", "-ec", script]), cwd=home, env=env, text=True)

            def trajctl(*arguments):
                command = unprivileged(BIN / "trajctl", *arguments)
                return subprocess.check_output(command, cwd=home, env=env, text=True).strip()

            as_member("mkdir repo; echo 1 > repo/old; git init -q repo")
            trajctl("mount", trajctl("import", "repo"), "work/mount")
            as_member("cd work/mount; echo 2 >> old; mkdir d; echo 3 > d/new; git add .")
            state = trajctl("commit", "work/mount")
            trajctl("unmount", "work/mount")
            as_member("rmdir work/mount work")
            output = trajctl("exec", state, "--", "sh", "-c", "stat -c %u:%g old d/new; git show :old")
    assert output.split() == ["0:0", "0:0", "1", "2"]


def test_the_lines_of_the_page_run(each_driver, podman, tiny, workspace, image_name, tmp_path):
    client = each_driver.client()
    client.tag("debian", tiny)
    client.tag("repo", workspace)
    podman_page, bwrap_line, binding, elsewhere, steps = blocks("containers.md", "sh")
    bwrap_page = re.sub("podman .*\n", bwrap_line, podman_page)
    limits = " ".join(option for option in RUN_OPTIONS if option.startswith("--ulimit"))
    env = each_driver.env | {"PODMAN": " ".join(podman.command), "PODMAN_OPTIONS": limits}
    for script in (
        podman_page.replace("podman run", "$PODMAN run $PODMAN_OPTIONS"),
        bwrap_page,
        re.sub(".* docker .*", "", binding).replace("localhost/my-image", image_name),
        f"{elsewhere}trajctl unmount /srv/repo".replace("/srv", f"{tmp_path}/srv"),
        steps,
    ):
        done = subprocess.run(["sh", "-ec", script], cwd=CHECKOUT, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stderr.endswith("hello\n")
