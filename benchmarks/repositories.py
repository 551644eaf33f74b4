"""Real repositories, and what a coding agent does in each."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.adapters import outside


class Repository(NamedTuple):
    """`source` gives a git repository with its libraries in `.deps`. `snippets` are programs for `python3 -c`."""

    source: Callable[[], Path]
    module: str
    symbol: str
    test_file: str
    snippets: tuple[str, str, str]
    test: str

    def commands(self, rollout: int, steps: int) -> list[str]:
        """Of each 14, as in recorded rollouts, 8 are plain, 1 is a search, 4 are Python and 1 is a test run."""
        commands = []
        for turn in range(-(-steps // 14)):
            mark, script = f"rollout {rollout}, turn {turn}", f"reproduce_{turn}.py"
            search = f"find . -name '*.py' -path '*{Path(self.module).stem}*' -not -path './.git/*'"
            commands += [
                f"ls -la {Path(self.module).parent}",
                search if turn % 2 else f"grep -rn '{self.symbol}' --include='*.py' .",
                f"nl -ba {self.module} | sed -n '{20 + 40 * turn},{140 + 40 * turn}p'",
                f"python3 -c '{self.snippets[0]}'",
                f"cat >{script} <<'END'\n# {mark}\n{self.snippets[1]}\nEND",
                f"python3 {script}",
                f"sed -i '$a # {mark}' {self.module}",
                f"python3 {script}",
                "git diff",
                f"head -100 {self.test_file}",
                self.test,
                f"python3 -c '{self.snippets[2]}'",
                "git status --short",
                f"grep -n 'def ' {self.module}",
            ]
        return commands[:steps]


def _from_pypi(name: str, version: str, *libraries: str) -> Path:
    def make(folder: Path) -> None:
        pip, source = [sys.executable, "-m", "pip"], folder / "source"
        outside.run(*pip, "download", "--no-deps", "--no-binary", name, f"{name}=={version}", "-d", folder)
        source.mkdir()
        outside.run("tar", "--strip-components=1", "-xf", next(folder.glob("*.tar.gz")), "-C", source)
        outside.run("chown", "-R", "0:0", source)
        outside.run(*pip, "install", "--no-compile", "--target", source / ".deps", *libraries)
        (source / ".gitignore").write_text("__pycache__\n.deps\n")
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "gc.auto=0"]
        for arguments in (["init"], ["add", "-A"], ["commit", "-m", "Import"], ["repack", "-ad"]):
            outside.run(*git, *arguments, cwd=source)

    return outside.cached(name, make, version.encode()) / "source"


REPOSITORIES = {
    "django": Repository(
        outside.django,
        "django/utils/text.py",
        "def slugify",
        "tests/utils_tests/test_text.py",
        (
            'from django.utils.text import slugify; print(slugify("A title"))',
            "import django; from django.conf import settings; settings.configure(); django.setup()\n"
            'from django.template import Context, Engine\nprint(Engine().from_string("{{ t|slugify }}")'
            '.render(Context({"t": "A title"})))',
            "from django.db import models; print(models.SlugField().max_length)",
        ),
        "python3 tests/runtests.py --parallel=1 utils_tests.test_text template_tests.filter_tests",
    ),
    "sympy": Repository(
        partial(_from_pypi, "sympy", "1.11.1", "mpmath==1.3.0", "pytest==7.4.4"),
        "sympy/printing/str.py",
        "def _print_Rational",
        "sympy/printing/tests/test_str.py",
        (
            "from sympy import Rational, sstr; print(sstr(Rational(1, 3), sympy_integers=True))",
            'from sympy import Eq, Limit, S, Symbol, sstr\nx = Symbol("x")\n'
            "print(sstr(Eq(x, S(1) / 2), sympy_integers=True), sstr(Limit(x, x, S(1) / 2)))",
            'from sympy import sympify; print(sympify("x**2 / 3"))',
        ),
        "python3 -m pytest -q sympy/printing/tests/test_str.py",
    ),
}
