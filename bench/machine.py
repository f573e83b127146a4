"""Describes the machine and the package versions, which every report records."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from .roster import Contestant


def describe() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = " ".join(found[1].split()) if found else platform.machine()
    gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    kernel = ".".join(platform.release().split(".")[:2])
    return f"{len(os.sched_getaffinity(0))} cores of {processor} with {gib:.0f} GiB, Linux {kernel}"


def versions(peers: tuple[Contestant, ...]) -> list[str]:
    own = [f"{name} {version(name)}" for name in ("hercules-trio", "trio", "msgspec", "pycurl")]
    pins = {re.sub(r"(\[.*\])?==", " ", pin) for peer in peers for pin in peer.pins}
    return [f"{platform.python_implementation()} {platform.python_version()}", *own, *sorted(pins)]
