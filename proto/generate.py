"""Write the Python stubs for every .proto file. With --check, fail if the committed ones are stale."""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PROTO = Path(__file__).resolve().parent
PROJECT = PROTO.parent / "pyproject.toml"
CLIENT = PROTO.parent / "client"


def generate(folder: Path) -> None:
    sources = sorted(str(path.relative_to(PROTO)) for path in PROTO.glob("trajcache/v1/*.proto"))
    outputs = [f"--{plugin}_out={folder}" for plugin in ("python", "grpc_python", "mypy")]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    [generator] = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]["stubs"]
    # It needs an older protobuf than the tests should see, so it gets an environment of its own.
    isolated = [sys.executable, "-m", "uv", "-q", "run", "--isolated", "--no-project", "--python", "<3.14"]
    command = [
        *isolated,
        "--with",
        generator,
        "python",
        "-m",
        "grpc_tools.protoc",
        "-I.",
        "--mypy_opt=quiet",
        *outputs,
        *sources,
    ]
    subprocess.run(command, cwd=PROTO, env=os.environ | {"PATH": path}, check=True)


def stubs(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.glob("trajcache/v1/*_pb2*")}


if __name__ == "__main__":
    if "--check" not in sys.argv:
        generate(CLIENT)
        sys.exit()
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        stale = sorted({name for name, _ in stubs(Path(scratch)).items() ^ stubs(CLIENT).items()})
    sys.exit(f"stale stubs, run `make stubs`: {', '.join(stale)}" if stale else 0)
