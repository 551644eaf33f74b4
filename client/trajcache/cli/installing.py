"""Puts the systemd unit and its settings file in place."""

import grp
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from trajcache.client.host_files import naming_errors, replacing
from trajcache.endpoint.launch import require_daemon
from trajcache.errors import InvalidInput, Refused

UNIT = "trajcached.service"
_SHIPPED = Path(__file__).parent.with_name("systemd")
_SHIPPED_COMMAND = "/usr/bin/env trajcached"


class Service:
    """The system's service or the user's. Under a `root` folder, only files are touched."""

    def __init__(self, *, user: bool, root: str | None = None) -> None:
        require_daemon()
        self.user, self._root = user, root
        home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        folder = Path(os.path.abspath(os.path.expanduser(home)) if user else "/etc")
        folder = Path(root or "/").absolute() / folder.relative_to("/")
        self.unit_file = folder / "systemd" / ("user" if user else "system") / UNIT
        self.settings_file = folder / "trajcache" / "trajcached.toml"

    def unit_text(self) -> str:
        """The unit, made to start the Python that is running now."""
        text = (_SHIPPED / ("user" if self.user else "") / UNIT).read_text()
        # A unit would read these as its own syntax.
        if not sys.executable.isprintable() or re.search(r"""["'\\$]""", sys.executable):
            raise Refused(f"systemd cannot run {sys.executable!r}; install TrajCache under a plainer path")
        python = '"' + sys.executable.replace("%", "%%") + '"'
        return text.replace(_SHIPPED_COMMAND, f"/usr/bin/env {python} -P -m trajcached")

    def settings_text(self, **chosen: str | None) -> str:
        text = (_SHIPPED / "trajcached.toml").read_text()
        for name, value in chosen.items():
            if value:
                [example] = re.findall(f"(?m)^##{name} = .*", text)
                text = text.replace(example, f"{name} = {json.dumps(value, ensure_ascii=False)}")
        return text

    def install(self, *, store: str | None, group: str | None, start: bool) -> None:
        """Settings that are there already are kept."""
        self._check_allowed()
        if group and self.user:
            raise InvalidInput("--group is for the system service")
        if group and not self._root:
            try:
                grp.getgrnam(group)
            except KeyError:
                raise InvalidInput(f"there is no group {group!r}; make it with `groupadd --system`") from None
        unit = self.unit_text()
        settings = self.settings_text(
            store=store and os.path.abspath(os.path.expanduser(store)), socket_group=group
        )
        if not self.settings_file.exists():
            _write(self.settings_file, settings)
        elif not _active_lines(settings) <= _active_lines(self.settings_file.read_text(errors="replace")):
            raise Refused(f"{self.settings_file} exists and is kept; set store and socket_group there")
        _write(self.unit_file, unit)
        if not self._root:
            self._systemctl("daemon-reload")
            self._systemctl("enable", UNIT)
            if start:
                self._systemctl("restart", UNIT)

    def uninstall(self) -> bool:
        """Whether there was a unit. The store and the settings stay."""
        self._check_allowed()
        if not self.unit_file.exists():
            return False
        if not self._root:
            self._systemctl("disable", "--now", UNIT)
        self.unit_file.unlink()
        if not self._root:
            self._systemctl("daemon-reload")
        return True

    def _check_allowed(self) -> None:
        if self._root:
            return
        if not self.user and os.geteuid() != 0:
            raise Refused("the system service needs root; use sudo, or --user for a service of your own")
        if not (os.path.isdir("/run/systemd/system") and shutil.which("systemctl")):
            raise Refused(
                "systemd is not running here; run `trajcached` yourself, or only write the files with --root /"
            )

    def _systemctl(self, *words: str) -> None:
        scope = ["--user"] if self.user else []
        done = subprocess.run(["systemctl", *scope, *words], capture_output=True, text=True, errors="replace")
        if done.returncode:
            journal = " ".join(["journalctl", *scope, "-u", "trajcached"])
            cause = done.stderr.strip().partition("\n")[0].rstrip(".")
            raise Refused(f"`systemctl {words[0]}` failed: {cause}; see `{journal}`")


def _active_lines(settings: str) -> set[str]:
    return set(re.findall(r"(?m)^\w.*", settings))


def _write(path: Path, text: str) -> None:
    with naming_errors(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    data = text.encode()
    with replacing(path) as file:
        file.write(data)
