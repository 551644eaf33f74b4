import random
import re
from pathlib import Path

import pytest

from tests.daemon.rig import refusal
from tests.pages import blocks
from tests.support import CHECKOUT
from trajcache.errors import InvalidInput
from trajcache.text.quantities import parse_duration, parse_size
from trajcached.base.config import Config
from trajcached.base.config_file import SECTIONS, read_settings
from trajcached.main import main, settings_of

SHIPPED = (CHECKOUT / "systemd/trajcached.toml").read_text()


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "settings.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Config(**read_settings(path))

    return load


def test_the_shipped_file_shows_every_setting_and_the_true_defaults(load):
    assert load(SHIPPED) == Config()
    assert load(re.sub(r"(?m)^#(?=\w+ =)", "", SHIPPED)) == Config()
    assert load(re.sub(r"(?m)^##?(?=\w+ =)", "", SHIPPED)).disk_budget_bytes == 500 * 10**9
    parts = ["", *re.split(r"(?m)^\[(\w+)\]$", SHIPPED)]
    shown = {
        name: re.findall(r"(?m)^##?(\w+) =", text) for name, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert {name: sorted(keys) for name, keys in shown.items()} == {
        name: sorted(set(model.__struct_fields__) - set(SECTIONS)) for name, model in SECTIONS.items()
    }


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("50 GB", 50 * 10**9),
        ("50gb", 50 * 10**9),
        ("50G", 50 << 30),
        ("50Gi", 50 << 30),
        (" 1.5 MiB ", 3 << 19),
        ("4.35\N{NO-BREAK SPACE}TB", 4_350_000_000_000),
        ("4096", 4096),
        ("12 bytes", 12),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("10m", 600),
        ("1h 30m", 5400),
        (".5", 0.5),
        ("1h30min", 5400),
        ("1.5 Hours", 5400),
        ("250ms", 0.25),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-1", "1,5 GB", "1,000", "GB", "50%", "1e9", "10:00", "5 parsecs", "1h 30"]
)
def test_doubtful_quantities_are_refused(text):
    for parse in (parse_size, parse_duration):
        with pytest.raises(InvalidInput, match="such as"):
            parse(text)


def test_values_as_people_write_them(load, tmp_path):
    config = load(
        '\ufeffstore = "~/states"\r\nlisten = ["run/s.sock", "127.0.0.1:7470"]\r\nretention_days = "36h"\r\n'
        'annotations = "tools.json"\r\nmetrics = 9470\r\ndisk_budget_bytes = 50e9\r\n'
        '[limits]\r\ntimeout_seconds = "10m"\r\nmemory_bytes = "4 GiB"\r\n'
    )
    assert (config.store, config.annotations) == (Path.home() / "states", tmp_path / "tools.json")
    assert config.listen == (f"unix:{tmp_path}/run/s.sock", "127.0.0.1:7470")
    assert (config.retention_days, config.metrics, config.disk_budget_bytes) == (1.5, "9470", 50 * 10**9)
    assert (config.limits.timeout_seconds, config.limits.memory_bytes) == (600, 4 << 30)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('\nlable = "x"', ":2: lable: unknown setting; did you mean 'label'?"),
        ('disk_budget = "5 GB"', ":1: disk_budget: unknown setting; did you mean 'disk_budget_bytes'?"),
        ('[limits]\n\nlabel = "x"', ":3: limits.label: belongs above the first [section]"),
        ("processes = 5", ":1: processes: belongs under [limits]"),
        ("# a\n[limit]\nprocesses = 5", ":2: limit: unknown setting; did you mean 'limits'?"),
        ("limits = 5", ":1: limits: is a section"),
        ("limits.processes = 0", ":1: limits.processes: expected integer >= 1"),
        ('driver = "btrfs"', ":1: driver: 'btrfs' is not one of auto, fuse, overlay"),
        ('disk_budget_bytes = "lots"', ":1: disk_budget_bytes: 'lots' is not a size, such as"),
        ('retention_days = "3M"', ":1: retention_days: '3M' is not a duration, such as"),
        ("[limits]\ntimeout_seconds = inf", ":2: limits.timeout_seconds: expected number <="),
        ("shadow_rate = nan", ":1: shadow_rate: expected number"),
        ("store = 5", ":1: store: expected a path in quotes"),
        ('store = ""', ":1: store: the path is empty"),
        ('store = "$HOME/store"', ":1: store: variables are not expanded"),
        ("disk_budget_bytes = 50", ":1: disk_budget_bytes: expected integer >= 1000000"),
        (
            "\n\ndisk_budget_bytes = 50 GB",
            '(at line 3, column 24); write each setting once, as name = "text"',
        ),
        ('label = "x"'.encode("utf-16"), ": not UTF-8"),
    ],
)
def test_a_fault_is_one_line_with_its_place_and_its_fix(load, tmp_path, text, complaint):
    with pytest.raises(InvalidInput) as caught:
        load(text)
    message = str(caught.value)
    assert (
        message.startswith(str(tmp_path / "settings.toml")) and complaint in message and "\n" not in message
    )


def test_no_value_of_any_setting_gives_another_kind_of_error(load):
    values = [
        '"x"',
        '""',
        '"\\u0000"',
        "-1",
        "1e400",
        "9" * 30,
        "true",
        "[1]",
        '[""]',
        "{a=1}",
        "2027-01-01",
        "0.5",
    ]
    chance, refused = random.Random(0), 0
    for section, model in SECTIONS.items():
        for key in model.__struct_fields__:
            for value in chance.sample(values, 6):
                try:
                    load(f"[{section}]\n" * bool(section) + f"{key} = {value}")
                except InvalidInput as error:
                    assert key in str(error)
                    refused += 1
    assert refused > 100


def test_the_settings_that_the_manual_shows(load):
    config = load(*blocks("operating.md", "toml"))
    assert (config.retention_days, config.limits.memory_bytes) == (1.5, 8 << 30)


def test_an_option_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    file = tmp_path / "settings.toml"
    file.write_text('store = "file"\ndriver = "fuse"\nlisten = "file.sock"\nremote = "file"')
    monkeypatch.delenv("TRAJCACHE_DRIVER", raising=False)
    monkeypatch.setenv("TRAJCACHE_STORE", f"{tmp_path}/variable")
    monkeypatch.setenv("TRAJCACHE_ADDRESS", "/a folder/variable.sock")
    options = main.make_context("trajcached", ["--store", f"{tmp_path}/option"]).params
    for flag in ("config", "system", "clean_up"):
        del options[flag]
    config, listener = settings_of(file, options, system=True)
    assert (config.store.name, listener.address, config.driver) == (
        "option",
        "unix:/a folder/variable.sock",
        "fuse",
    )


def test_the_system_service_keeps_its_socket_beside_tcp():
    config, listener = settings_of(None, {"listen": ("127.0.0.1:7470",)}, system=True)
    assert (str(config.store), str(listener.socket)) == (
        "/var/lib/trajcache",
        "/run/trajcache/trajcached.sock",
    )
    assert listener.tcp == ("127.0.0.1:7470",)


@pytest.mark.parametrize("listen", [("7470",), (":7470",), ("/a", "/b"), ("/" + "x" * 200,), ("host:99999",)])
def test_a_faulty_address_is_refused(listen):
    with pytest.raises(InvalidInput):
        settings_of(None, {"listen": listen}, system=False)


def test_the_daemon_refuses_bad_settings_before_it_makes_a_store(tmp_path):
    (tmp_path / "settings.toml").write_text("reuse = 'always'")
    status, line = refusal("--store", tmp_path / "store", "--config", tmp_path / "settings.toml")
    assert status == 2 and "settings.toml:1: reuse: 'always' is not one of" in line
    assert not (tmp_path / "store").exists()
