"""The shape of the project: which way imports point, what the manual links to, and what a wheel holds."""

import ast
import graphlib
import os
import re
import subprocess
import sys

import pytest

from tests.support import CHECKOUT

BARRED = {
    "client/trajcache": {"trajfs", "trajcached", "lmdb", "pyfuse3"},
    "fusefs/trajfs": {"trajcached"},
}
NEEDS_ACTIONS = {"trajcache.actions", "trajcache.tools", "trajcache.history"}
# Each row of the daemon imports only the rows above it, and the folders of one row do not import in a circle.
DAEMON_ORDER = "base sandbox host tables cache execution operations records space fleet admin rpc"
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


@pytest.mark.parametrize("package", BARRED)
def test_imports_point_one_way(package):
    found = {(path.name, name) for path in (CHECKOUT / package).rglob("*.py") for name in imports(path)}
    assert len(found) > 100
    assert [pair for pair in found if pair[1].partition(".")[0] in BARRED[package]] == []
    if package == "fusefs/trajfs":
        assert [pair for pair in found if pair[1] in NEEDS_ACTIONS] == []


def test_each_folder_of_the_daemon_imports_only_earlier_ones():
    order, root = DAEMON_ORDER.split(), CHECKOUT / "daemon/trajcached"
    assert {path.parent.name for path in root.glob("*/__init__.py")} == {*order, "doctor"}
    for at, folder in enumerate(order):
        for path in (root / folder).rglob("*.py"):
            names = {name.split(".")[1] for name in imports(path) if name.startswith("trajcached.")}
            assert names <= set(order[: at + 1]), path
            if folder != "rpc":
                assert not [name for name in imports(path) if name.startswith(("grpc", "trajcache.v1"))], path


def runtime_imports(node):
    """Each name that may be a module, except those imported for their types alone."""
    if isinstance(node, ast.ImportFrom) and not node.level:
        yield from ((f"{node.module}.{alias.name}", node.module) for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from runtime_imports(child)


def test_no_modules_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(CHECKOUT / top).with_suffix("").parts).removesuffix(".__init__"): path
        for top in ("client", "fusefs", "daemon")
        for path in (CHECKOUT / top).glob("traj*/**/*.py")
    }
    needs = {
        module: {
            name if name in paths else parent
            for name, parent in runtime_imports(ast.parse(path.read_bytes()))
        }
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("trajcache.connection") < order.index("trajcache.client.blocking")


def test_no_source_uses_the_private_layer_of_grpcio():
    sources = [path for top in ("client", "daemon") for path in (CHECKOUT / top).rglob("*.py")]
    private = re.compile(r"grpc\._|from grpc import _|\._rpc_event|\._channel\._")
    assert [path for path in sources if path.parent.name != "v1" and private.search(path.read_text())] == []


def test_the_client_loads_no_part_of_the_daemon():
    probe = "import sys; from trajcache import AsyncClient, Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout
    assert not {"trio", "lmdb", "pyfuse3"} & set(loaded.split())


def test_every_link_in_the_manual_leads_somewhere_and_every_page_is_listed():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_readme_runs_as_written_from_a_wheel(tmp_path):
    uv, site = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "site"
    subprocess.run([*uv, "build", "--wheel", "-o", tmp_path, CHECKOUT], check=True)
    [wheel] = tmp_path.glob("*.whl")
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", site, wheel]
    subprocess.run([*uv, *install], check=True)
    subprocess.run(["cp", "-r", CHECKOUT / "examples", tmp_path], check=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRAJCACHE_")}
    env |= {"PYTHONPATH": str(site), "PATH": f"{site}/bin:{env['PATH']}", "TRAJCACHE_STORE": f"{tmp_path}/s"}

    def run(*argv):
        done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    usage = PAGES[0].read_text().partition("## Use")[2]
    assert str(site) in run(sys.executable, "-c", "import trajcached; print(trajcached.__file__)")
    try:
        assert "board.replace" in run("bash", "-e", "-c", re.search(r"```sh\n(.*?)```", usage, re.DOTALL)[1])
        printed = run(sys.executable, "-c", re.search(r"```python\n(.*?)```", usage, re.DOTALL)[1])
        assert [line.split()[1] for line in printed.splitlines()] == ["0"] * 8
    finally:
        run("trajctl", "shutdown")
