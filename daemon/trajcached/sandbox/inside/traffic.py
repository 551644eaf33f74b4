"""What the sandbox's network has carried."""

from .processes import read

UPLINK = "tap0"
_TIME_WAIT = b"06"
# As /proc/net/tcp and tcp6 spell the end of an address in 127.0.0.0/8, and ::1.
_LOOPBACK_ENDINGS = (b"7F", b"0" * 24 + b"01000000")


def sent() -> tuple[int, int] | None:
    """Two counts of the packets that left the loopback, or None without an uplink.

    The uplink's own count moves only once its relay has taken a packet. The other one moves at once.
    """
    rows = (line.partition(b":") for line in read("/proc/net/dev").splitlines()[2:])
    packets = {name.strip().decode(): int(counters.split()[9]) for name, _, counters in rows}
    if UPLINK not in packets:
        return None
    names, values = (line.split() for line in read("/proc/net/snmp").splitlines()[:2])
    return packets[UPLINK], int(values[names.index(b"OutRequests")]) - packets["lo"]


def left_since(before: tuple[int, int] | None) -> bool:
    """If the uplink has gone meanwhile, nothing proves that no packet left."""
    if before is None:
        return False
    now = sent()
    return now is None or now[0] > before[0] or now[1] > before[1]


def has_lingering_ports() -> bool:
    """Whether a closed connection on the loopback still keeps a server from binding its port."""
    words = read("/proc/net/sockstat").split()
    if words[words.index(b"tw") + 1] == b"0":
        return False
    rows = (line.split() for kind in ("tcp", "tcp6") for line in read(f"/proc/net/{kind}").splitlines()[1:])
    return any(row[3] == _TIME_WAIT and row[1][:-5].endswith(_LOOPBACK_ENDINGS) for row in rows)
