import gzip
import json
import os
import socket
import subprocess
import tarfile
import threading
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from tests.daemon.rig import free_port
from tests.fusefs.archive_support import (
    COMPRESSORS,
    Layout,
    entry_at,
    files_of,
    fill_awkwardly,
    folder_member,
    hard_link,
    imported,
    member,
    sha256,
    symlink,
    tar_of,
)
from tests.podman_support import make_tiny_rootfs, private_podman
from tests.support import eventually, require_programs, require_root
from trajcache.errors import InvalidInput, LimitExceeded, NotFound, Refused, TrajCacheError, Unavailable
from trajfs import exporting
from trajfs.editor import Editor
from trajfs.importing import ImportLimits, import_reference, resolve_reference
from trajfs.oci_format import ARCHITECTURE
from trajfs.state import RunConfig

LOWER = tar_of(
    member("gone", b"x"),
    member("tree/deep/file"),
    member("opaque/old"),
    member("opaque/sub/old"),
    member("becomes-folder"),
    member("becomes-file/inner"),
    member("one", b"shared"),
    hard_link("two", "one"),
    hard_link("three", "one"),
)
UPPER = tar_of(
    member(".wh.gone"),
    member(".wh.tree"),
    member(".wh.never-there"),
    folder_member("opaque/sub"),
    member("opaque/sub/before"),
    member("opaque/.wh..wh..opq"),
    member("opaque/after"),
    folder_member("becomes-folder"),
    member("becomes-file", b"f"),
    member("one", b"replaced"),
)
MERGED = {
    "becomes-file": b"f",
    "becomes-folder": None,
    "one": b"replaced",
    "opaque": None,
    "opaque/after": b"",
    "opaque/sub": None,
    "opaque/sub/before": b"",
    "three": b"shared",
    "two": b"shared",
}
SETTINGS = {"Env": ["B=1", "A=x=y", "B=2"], "User": "app:staff", "WorkingDir": "/opaque/"}


@pytest.fixture
def layout(tmp_path):
    return Layout(tmp_path / "layout")


def skopeo(*arguments):
    require_programs("skopeo")
    subprocess.run(["skopeo", "copy", "--quiet", *arguments], check=True)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_layers_and_settings(store, layout, compression):
    state = imported(store, layout.finish(layout.image(LOWER, UPPER, compression=compression, **SETTINGS)))
    assert files_of(store, state) == MERGED
    assert [entry_at(store, state, path).links for path in (b"one", b"two")] == [1, 2]
    assert state.config == RunConfig("image", ((b"A", b"x=y"), (b"B", b"2")), b"/opaque", "app:staff")


def test_an_entrypoint_is_kept_and_exported_and_a_command_alone_changes_no_id(store, layout, tmp_path):
    def state_of(**settings):
        return imported(store, layout.finish(layout.image(LOWER, **settings)))

    state = state_of(Entrypoint=["/start", "a b"], Cmd=["serve"])
    assert (state.config.entrypoint, state.config.command) == (("/start", "a b"), ("serve",))
    assert state.id.content != state_of().id.content
    assert state_of(Entrypoint=[""], Cmd=["serve"]).id == state_of().id
    (tmp_path / "out.tar").write_bytes(b"".join(exporting.oci(store, state)))
    assert imported(store, tmp_path / "out.tar").config == state.config


def test_every_packaging_of_an_image_is_one_state(store, layout, tmp_path):
    folder = layout.finish(layout.image(LOWER, LOWER, UPPER, **SETTINGS))
    skopeo(f"oci:{folder}", f"oci-archive:{tmp_path}/oci.tar")
    skopeo(f"oci:{folder}", f"docker-archive:{tmp_path}/docker.tar:example:1")
    (tmp_path / "docker.tgz").write_bytes(gzip.compress((tmp_path / "docker.tar").read_bytes()))
    for litter in (".DS_Store", "blobs/._sha256"):
        (folder / litter).touch()
    subprocess.run(["tar", "--zstd", "-cf", tmp_path / "dotted.tar.zst", "-C", folder, "."], check=True)
    subprocess.run(["tar", "-xf", "docker.tar", "--one-top-level=unpacked"], cwd=tmp_path, check=True)
    forms = ("layout", "oci.tar", "docker.tar", "docker.tgz", "dotted.tar.zst", "unpacked")
    assert len({imported(store, tmp_path / form).id for form in forms}) == 1


def packagings(tmp_path, files):
    archive = tar_of(*(member(name, data) for name, data in files.items()))
    (tmp_path / "all.tar").write_bytes(archive)
    (tmp_path / "all.tgz").write_bytes(gzip.compress(archive))
    subprocess.run(["tar", "-xf", "all.tar", "--one-top-level"], cwd=tmp_path, check=True)
    return [tmp_path / form for form in ("all", "all.tar", "all.tgz")]


@pytest.mark.parametrize("manifest", [b"[]", b'{"Config": "a", "Layers": []}'])
def test_a_project_with_a_manifest_json_is_no_image(store, tmp_path, manifest):
    files = {"manifest.json": manifest, "0" * 64 + ".json": b"{}"}
    for source in packagings(tmp_path, files):
        assert files_of(store, imported(store, source)) == files


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        ("config.json", "{}.tar.gz"),
        ("/config.json", "/layer.tar"),
        ("blobs/config", "blobs/sha256/{}.tar.gz"),
    ],
)
def test_a_docker_archive_may_name_its_parts_freely(store, tmp_path, config, layer):
    inside = tar_of(member("inside", b"x"))
    layer = layer.format(sha256(inside)[7:])
    settings = json.dumps({"rootfs": {"type": "layers", "diff_ids": [sha256(inside)]}}).encode()
    manifest = json.dumps([{"Config": config, "Layers": [layer]}]).encode()
    files = {"README": b"", config: settings, layer: gzip.compress(inside), "manifest.json": manifest}
    for source in packagings(tmp_path, files):
        assert files_of(store, imported(store, source)) == {"inside": b"x"}
    for source in packagings(tmp_path, files | {"manifest.json": manifest[:-1]}):
        with pytest.raises(InvalidInput, match=r"'manifest\.json' is not valid"):
            imported(store, source)


def test_a_layer_is_read_as_podman_reads_it_and_a_tar_as_gnu_tar_does(store, layout, tmp_path):
    link = member("twin", kind=tarfile.LNKTYPE, link="file", mode=0o700, gid=7, mtime=9)
    archive = tarfile.TarInfo.create_pax_global_header({"uid": "5"}) + tar_of(member("file", mtime=1), link)
    (tmp_path / "plain.tar").write_bytes(archive)
    (tmp_path / "out").mkdir()
    folder = layout.finish(layout.image(archive))
    with private_podman() as podman, chdir(tmp_path):
        mounted = podman("image", "mount", podman("pull", "--quiet", f"oci:{folder.name}").strip()).strip()
        assert imported(store, folder).id == imported(store, mounted, rootfs=True).id
    subprocess.run(["tar", "-xpf", "plain.tar", "--numeric-owner", "-C", "out"], cwd=tmp_path, check=True)
    assert len({imported(store, tmp_path / form, rootfs=True).id for form in ("plain.tar", "out")}) == 1


def test_odd_names_times_and_records_are_read_as_podman_reads_them(store, layout, tmp_path):
    layer = tar_of(
        member(
            "blank", b"x", mtime=7, uid=3, pax_headers=dict.fromkeys(("path", "mtime", "uid", "size"), "")
        ),
        member("a/../b", mtime=-5),
        hard_link("twin", "z/../b"),
        member("/../far", mtime=2**40, pax_headers={"SCHILY.xattr.user.a%25b": "1"}),
    )
    folder = layout.finish(layout.image(layer))
    with private_podman() as podman, chdir(tmp_path):
        mounted = podman("image", "mount", podman("pull", "--quiet", f"oci:{folder.name}").strip()).strip()
        assert imported(store, folder).id == imported(store, mounted, rootfs=True).id


def test_a_layer_keeps_an_empty_xattr_as_docker_does(store, layout):
    image = layout.image(tar_of(member("a", pax_headers={"SCHILY.xattr.user.empty": ""})))
    assert entry_at(store, imported(store, layout.finish(image)), b"a").xattrs == ((b"user.empty", b""),)


def test_hard_links_with_times_of_their_own_take_linear_work(store, layout, monkeypatch):
    written, write = [], Editor._set
    monkeypatch.setattr(
        Editor, "_set", lambda self, path, entry: written.append(path) or write(self, path, entry)
    )
    links = (member(str(number), kind=tarfile.LNKTYPE, link="a", mtime=number) for number in range(200))
    state = imported(store, layout.finish(layout.image(tar_of(member("a"), *links))))
    entries = [entry_at(store, state, name) for name in (b"a", b"7", b"199")]
    assert {(entry.mtime_ns, entry.links) for entry in entries} == {(199 * 10**9, 201)}
    assert len(written) < 1000


@pytest.mark.parametrize("upper", [member("a", b"new"), member(".wh.a")])
def test_a_file_that_outlives_its_hard_link_is_as_if_it_never_had_one(store, layout, upper):
    first, plain = member("a", b"old"), member("b", b"old")
    linked, apart = (
        imported(store, layout.finish(layout.image(tar_of(first, second), tar_of(upper))))
        for second in (hard_link("b", "a"), plain)
    )
    assert linked.id == apart.id


@pytest.mark.parametrize("whiteout", ["a/.wh.x", "./a/.wh..wh..opq"])
@pytest.mark.parametrize(("new", "shown"), [(symlink("a", "b"), b"->b"), (member("a"), b"")])
def test_whiteouts_of_a_replaced_folder_delete_nothing_else(store, layout, new, shown, whiteout):
    image = layout.image(tar_of(member("a/x"), member("b/x")), tar_of(new, member(whiteout)))
    assert files_of(store, imported(store, layout.finish(image))) == {"a": shown, "b": None, "b/x": b""}


def test_a_folder_is_searched_once_however_often_it_is_marked_opaque(store, layout, monkeypatch):
    searched, names = [], Editor.names
    monkeypatch.setattr(Editor, "names", lambda self, path: searched.append(path) or names(self, path))
    upper = tar_of(*(member(f"d/{name}") for number in range(3) for name in (number, ".wh..wh..opq")))
    state = imported(store, layout.finish(layout.image(tar_of(member("d/old")), upper)))
    assert (set(files_of(store, state)), searched) == ({"d", "d/0", "d/1", "d/2"}, [b"d"])


def test_a_layer_may_go_on_after_a_whole_end_marker(store, layout):
    def image(zeros):
        return layout.finish(layout.image(tar_of(member("a"))[:512] + bytes(zeros) + b"junk" * 50_000))

    assert files_of(store, imported(store, image(1024))) == {"a": b""}
    with pytest.raises(InvalidInput, match="data follows its end"):
        imported(store, image(512))


def test_a_layer_writes_through_symlinks_inside_the_image(store, layout):
    lower = tar_of(member("run/old"), symlink("var/run", "/run"), symlink("up", "../.."))
    upper = tar_of(member("/var/run/pid"), member("var/run/.wh.old"), member("up/top"), member(".wh.top"))
    paths = files_of(store, imported(store, layout.finish(layout.image(lower, upper))))
    assert set(paths) == {"run", "run/pid", "top", "up", "var", "var/run"}


@pytest.mark.parametrize(
    ("cwd", "made"), [("/a/b", {"a", "a/b"}), ("/link/in", {"real", "real/in"}), ("/file/in", set())]
)
def test_a_missing_working_directory_is_made(store, layout, cwd, made):
    image = layout.image(tar_of(symlink("link", "/real"), member("file")), WorkingDir=cwd)
    assert set(files_of(store, imported(store, layout.finish(image)))) == {"link", "file", *made}


def test_a_layer_may_be_empty_or_lack_its_end_marker(store, layout):
    unended = tar_of(member("a", b"abc"))[:515]
    state = imported(store, layout.finish(layout.image(b"", unended, bytes(1024))))
    assert files_of(store, state) == {"a": b"abc"}


def test_an_index_gives_this_machines_platform(store, layout):
    def offer(name, architecture, os="linux", **more):
        image = layout.image(tar_of(member(name)), architecture=architecture)
        return {**image, "platform": {"os": os, "architecture": architecture, **more}}

    others = [offer("other", "mips"), offer("attestation", "unknown", "unknown")]
    ours = [offer("newer", ARCHITECTURE, variant="v9"), offer("ours", ARCHITECTURE)]
    assert list(files_of(store, imported(store, layout.finish(layout.index(*others, *ours))))) == ["ours"]
    with pytest.raises(InvalidInput, match="is for 'linux/mips, unknown/unknown', and this machine"):
        imported(store, layout.finish(layout.index(*others)))
    with pytest.raises(InvalidInput, match="is for 'linux/mips'"):
        imported(store, layout.finish(layout.image(LOWER, architecture="mips")))


def test_two_images_are_ambiguous_but_two_tags_are_not(store, layout):
    def tagged(image, tag):
        return {**image, "annotations": {"org.opencontainers.image.ref.name": tag}}

    one, other = layout.image(LOWER), layout.image(UPPER)
    assert imported(store, layout.finish(tagged(one, "a"), tagged(one, "b")))
    with pytest.raises(InvalidInput, match=r"holds 2 images, \['a', 'b'\]"):
        imported(store, layout.finish(tagged(one, "a"), tagged(other, "b")))


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_layer_with_the_wrong_digest_is_refused(store, layout, compression):
    folder = layout.finish(layout.image(LOWER, UPPER, compression=compression))
    path = layout.path(layout.layers[1]["digest"])
    for wrong in (COMPRESSORS[compression](LOWER), path.read_bytes()[:100], b""):
        path.write_bytes(wrong)
        with pytest.raises(InvalidInput, match=f"layer 2: its digest should be .* but is {sha256(wrong)}"):
            imported(store, folder)
    path.unlink()
    with pytest.raises(InvalidInput, match="layer 2: the image lacks its file"):
        imported(store, folder)


def test_broken_images_get_one_line(store, layout, tmp_path):
    def refused(manifest, message, **options):
        with pytest.raises((InvalidInput, LimitExceeded), match=message):
            imported(store, layout.finish(manifest), **options)

    refused(layout.image(LOWER, diff_ids=[sha256(UPPER)]), "layer 1: its digest should be")
    refused(layout.image(LOWER, UPPER, diff_ids=[sha256(LOWER)]), "2 layers, and its config lists 1")
    refused(layout.image(tar_of(member("../evil"))), "escapes")
    refused(layout.image(LOWER, Env=["A=\0"]), "zero byte")
    refused(layout.image(LOWER, Env="A=1"), r"is not valid: .*\$\.config\.Env")
    refused(layout.image(LOWER), "limit of 100 bytes", limits=ImportLimits(metadata_bytes=100))
    refused({"digest": "sha256:../../../secret", "size": 1}, "is not a SHA-256")
    refused(layout.blob("manifest.v1+json", b'{"x":' + b"[" * 100_000), "is not valid")
    image = layout.image(LOWER)
    config = layout.path(layout.config["digest"])
    config.write_bytes(config.read_bytes() + b" ")
    refused(image, "its digest should be")
    config.rename(tmp_path / "outside")
    config.symlink_to(tmp_path / "outside")
    refused(image, "lacks its file")


def export(store, state, path):
    with path.open("wb") as file:
        file.writelines(exporting.oci(store, state))
    return path


def test_an_exported_image_imports_to_the_same_state(store, tmp_path):
    fill_awkwardly(tmp_path / "in")
    config = RunConfig("image", ((b"A", "é".encode()),), b"/empty folder", "7")
    state = replace(imported(store, tmp_path / "in", rootfs=True), config=config)
    path = export(store, state, tmp_path / "image.tar")
    assert imported(store, path).id == state.id
    assert path.read_bytes() == b"".join(exporting.oci(store, state))


def test_what_no_image_can_hold_is_refused_before_any_bytes(store, tmp_path):
    (tmp_path / "in").mkdir()
    with pytest.raises(Refused, match=r"a workspace .* --format tar"):
        exporting.oci(store, imported(store, tmp_path / "in"))
    with pytest.raises(Refused, match="must be UTF-8"):
        exporting.oci(
            store, replace(imported(store, tmp_path / "in"), config=RunConfig("image", cwd=b"/\xff"))
        )
    (tmp_path / "in/.wh.a").touch()
    with pytest.raises(Refused, match=r"reads '\.wh\.a' as a deletion"):
        exporting.oci(store, imported(store, tmp_path / "in", rootfs=True))


def test_podman_runs_an_export_and_saves_the_same_files(store, tmp_path):
    rootfs = make_tiny_rootfs(tmp_path / "rootfs")
    (rootfs / "app").mkdir()
    (rootfs / "app/note").write_text("inside\n")
    with (rootfs / "app/sparse").open("wb") as file:
        os.pwrite(file.fileno(), b"end", 1 << 20)
    config = RunConfig("image", ((b"GREETING", b"hello there"), (b"PATH", b"/bin")), b"/app", "1234")
    state = replace(imported(store, rootfs, rootfs=True), config=config)
    name = f"localhost/trajcache:{state.id[:12]}"
    with private_podman() as podman:
        assert name in podman("load", "-i", export(store, state, tmp_path / "image.tar"))
        output = podman.run(name, "sh", "-c", "echo $GREETING; id -u; cat note")
        assert output == "hello there\n1234\ninside\n"
        podman("save", "-o", tmp_path / "saved.tar", name)
    assert imported(store, tmp_path / "saved.tar").id == state.id


@pytest.fixture
def registry(tmp_path):
    require_programs("docker-registry", "skopeo")
    port = free_port()
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}}
    (tmp_path / "registry.yml").write_text(json.dumps(config))
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yml"], **quiet) as server:
        try:
            eventually(listening, "the registry listens")
            yield f"docker://127.0.0.1:{port}", server
        finally:
            server.kill()


def test_a_registry_image_is_pinned_by_digest(store, layout, registry, tmp_path):
    host, server = registry
    scratch = tmp_path / "odd:scratch"

    def pull(reference, **options):
        with store.batch() as batch:
            result = import_reference(batch, reference, scratch, **options)
            batch.commit()
        return result

    def push(manifest, *options):
        skopeo("--dest-tls-verify=false", *options, f"oci:{layout.finish(manifest)}", f"{host}/team/app:v1")
        return imported(store, layout.folder)

    first = push(layout.image(LOWER, UPPER, **SETTINGS), "--format=v2s2")
    state, pinned = pull(f"{host}/team/app:v1")
    assert state == first
    assert pinned == resolve_reference(f"{host}/team/app:v1") and pinned.startswith(
        f"{host}/team/app@sha256:"
    )

    offers = [
        {**layout.image(layer, architecture=name), "platform": {"os": "linux", "architecture": name}}
        for layer, name in ((UPPER, "mips"), (LOWER, ARCHITECTURE))
    ]
    second = push(layout.index(*offers), "--all")
    assert pull(f"{host}/team/app:v1")[0] == second != first
    assert pull(pinned.replace("@", ":v1@")) == (first, pinned)

    with pytest.raises(NotFound, match=r"app:absent: .*manifest unknown"):
        pull(f"{host}/team/app:absent")
    with pytest.raises(LimitExceeded):
        pull(pinned, limits=ImportLimits(data_bytes=100))
    assert not list(scratch.iterdir())
    server.kill()
    server.wait()
    assert resolve_reference(pinned) == pinned
    with pytest.raises(Unavailable, match="connection refused"):
        resolve_reference(f"{host}/team/app:v1")


@pytest.mark.parametrize(
    "reference", ["docker://", "docker://--help", "dir:/etc", "docker://127.0.0.1:1/A b"]
)
def test_a_malformed_reference_never_reaches_skopeo(reference, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InvalidInput, match="is not an image reference"):
        resolve_reference(reference)


def test_a_password_in_a_reference_is_not_repeated(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InvalidInput, match="skopeo login") as refusal:
        resolve_reference("docker://me:hunter2@registry.example/app:1")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("code", "location", "body", "kept"),
    [
        (307, "http://SECRET:SECRET@{host}/SECRET?signature=SECRET", b"", "10 redirects"),
        (307, "/again?signature=SECRET", b"", "10 redirects"),
        (403, "", b"<Error><Key>SECRET</Key></Error>", "403"),
        (403, "", b'{"errors": [{"code": "DENIED", "message": "expired: Bearer SECRET"}]}', "expired"),
    ],
)
def test_a_failed_pull_shows_no_signature_or_login(code, location, body, kept):
    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v2/" else code)
            self.send_header("Location", location.format(host=host))
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

    require_programs("skopeo")
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(TrajCacheError, match=kept) as raised:
            resolve_reference(f"docker://{host}/image")
        server.shutdown()
    assert "SECRET" not in str(raised.value)


def test_trajctl_pulls_an_image_and_steps_get_its_settings(layout, registry, shared_daemon, tmp_path):
    require_root()
    rootfs = make_tiny_rootfs(tmp_path / "rootfs")
    layer = subprocess.check_output(["tar", "-cf", "-", "-C", rootfs, "."])
    image = layout.image(
        layer, LOWER, compression="", Env=["PATH=/bin", "A=b"], User="1234", WorkingDir="/tree"
    )
    reference = f"{registry[0]}/app:v1"
    skopeo("--dest-tls-verify=false", f"oci:{layout.finish(image)}", reference)
    state = shared_daemon.trajctl("import", reference).stdout.strip()
    assert shared_daemon.trajctl("import", layout.folder).stdout.strip() == state
    done = shared_daemon.trajctl("exec", state, "--", "sh", "-c", "echo $A $PWD; id -u")
    assert done.stdout == "b /tree\n1234\n"


def test_a_missing_skopeo_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Refused, match="apt install skopeo"):
        resolve_reference("docker://127.0.0.1:1/app")


def test_a_client_imports_an_image_by_reference(layout, registry, shared_daemon):
    host, _ = registry
    folder, reference = layout.finish(layout.image(LOWER)), f"{host}/team/app:v1"
    skopeo("--dest-tls-verify=false", f"oci:{folder}", reference)
    client = shared_daemon.client()
    image = client.import_image(reference.removeprefix("docker://"), tag="pulled")
    assert image.state == client.tags()["pulled"] == client.import_path(folder)
    assert client.read_file(image, "/two") == b"shared"
    done = shared_daemon.trajctl("import", image.pinned_reference)
    assert done.stdout == f"{image.state}\n" and f"pinned: {host}/team/app@sha256:" in done.stderr
    with pytest.raises(NotFound, match="team/absent"):
        client.import_image(f"{host}/team/absent:v1")


@pytest.mark.parametrize("annotation", ["io.containerd.manifest.subject", "vnd.docker.reference.type"])
def test_a_referrer_without_a_platform_is_passed_over(store, layout, annotation):
    signature = layout.image(tar_of(member("signature")))
    image = layout.image(LOWER, UPPER)
    signature["annotations"] = {annotation: image["digest"]}
    assert files_of(store, imported(store, layout.finish(signature, layout.index(image)))) == MERGED


@pytest.mark.parametrize("manifests", [None, []])
def test_an_index_without_images_gives_way_to_the_manifest_of_docker(store, layout, tmp_path, manifests):
    folder = layout.finish(layout.image(LOWER, UPPER, compression=""))
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    with pytest.raises(InvalidInput, match="lists no image"):
        imported(store, folder)
    config, *layers = (
        "blobs/" + each["digest"].replace(":", "/") for each in (layout.config, *layout.layers)
    )
    (folder / "manifest.json").write_text(
        json.dumps([{"Config": config, "RepoTags": None, "Layers": layers}])
    )
    subprocess.run(["tar", "-cf", tmp_path / "saved.tar", "-C", folder, "."], check=True)
    assert files_of(store, imported(store, tmp_path / "saved.tar")) == MERGED
