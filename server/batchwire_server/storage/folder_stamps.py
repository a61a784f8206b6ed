"""The stamp of a local folder, which changes whenever a name in it is added, removed or renamed."""

import contextlib
import os
import time
from pathlib import Path

SETTLED_SECONDS = 2
"""How old a folder's last change must be. A second change within one clock tick keeps the stamp."""

# Other file systems may keep a folder's times as its names change. Mounted buckets do, and so do
# overlays and read-only images that are rebuilt.
_RELIABLE_TYPES = {
    *("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs"),
    *("nfs", "nfs4", "lustre", "gpfs"),
}


def reliable_devices() -> set[int]:
    """Return the devices of the mounted file systems that are known to update a folder's times."""
    devices = set()
    with contextlib.suppress(OSError):  # Only Linux has this file.
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            mount, _, file_system = line.partition(" - ")
            if file_system.partition(" ")[0] in _RELIABLE_TYPES:
                devices.add(os.makedev(*map(int, mount.split(" ")[2].split(":"))))
    return devices


def folder_status(address: str) -> os.stat_result:
    """Return a folder's status. Raises OSError if the folder may not be listed.

    The folder is opened first, which makes an NFS client drop the status that it has cached.
    """
    descriptor = os.open(address, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def stamp_of(status: os.stat_result) -> str:
    """Return a folder's stamp, or "" if the folder changed too recently for it to be relied on."""
    if time.time() - status.st_ctime < SETTLED_SECONDS:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
