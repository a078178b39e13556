"""The disk cache of machine code.

Each entry is one file, written under a temporary name and then renamed, so concurrent processes never see half of
it. It starts with a checksum of its key and code: a damaged or misplaced file is compiled again instead of being run.
"""

import contextlib
import hashlib
import os
import struct
import sys
import sysconfig
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from symlmg import __version__, _imported_at

LIBRARY = f"{Path(__file__).parents[1]}{os.sep}"


def digest(*identity: Any) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:40]


@cache
def sources() -> str:
    """A digest of the library's code. It is part of each key, so that no stale entry is ever loaded.

    If files have changed since the import, this process may run a mixture of versions, and shares nothing.
    """
    files = sorted(file for file in Path(LIBRARY).rglob("*.py") if file.is_file())  # Editors leave dangling links.
    contents = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    has_changed = any(_imported_at < file.stat().st_ctime <= time.time() for file in files)
    return digest(__version__, contents, has_changed and _imported_at)


def interpreter() -> tuple[Any, ...]:
    """What fixes the layout of the objects that machine code reads. Several Pythons may share one cache."""
    build = sys.implementation.cache_tag, sys.version, getattr(sys, "abiflags", ""), sysconfig.get_platform()
    layout = struct.calcsize("P"), object.__basicsize__, np.ndarray.__basicsize__, hasattr(sys, "gettotalrefcount")
    return *build, *layout, np.__version__


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _path(key: str) -> Path:
    folder = os.environ.get("SYMLMG_CACHE") or platformdirs.user_cache_dir("symlmg")
    return Path(os.path.expanduser(folder), f"{key}.kernel")


def load(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:32], stored[32:]
    return payload if _checksum(key, payload) == checksum else None


def save(key: str, payload: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(_checksum(key, payload) + payload)
            draft.replace(path)
