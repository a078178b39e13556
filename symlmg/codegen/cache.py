"""The disk cache of machine code.

Each entry is one file, written under a temporary name and then renamed, so concurrent processes never see half of
it. It starts with its own checksum: a damaged file is compiled again instead of being run.
"""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs


def digest(*identity: Any) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:40]


@cache
def sources(package: Path) -> str:
    """A digest of a package's code. It is part of each key, so that no stale entry is ever loaded."""
    return digest(*(file.read_bytes() for file in sorted(package.glob("*.py"))))


def _path(key: str) -> Path:
    return Path(os.environ.get("SYMLMG_CACHE") or platformdirs.user_cache_dir("symlmg"), f"{key}.kernel")


def load(key: str) -> bytes | None:
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:32], stored[32:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def save(key: str, payload: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(path)
