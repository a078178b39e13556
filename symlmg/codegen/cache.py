"""The disk cache of compiled kernels.

Each kernel is one file, written under a temporary name and then renamed, so concurrent processes never
see half of it. It starts with its own checksum: a damaged file is compiled again instead of being run.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, compiler, serialize


def folder() -> Path:
    return Path(os.environ.get("SYMLMG_CACHE") or platformdirs.user_cache_dir("symlmg"))


class KernelCache(caching.NullCache):
    """Stands in for Numba's own cache, which needs a source file and fails on damaged entries."""

    def __init__(self, key: str) -> None:
        self.key = key

    def _path(self, signature: Any, codegen: Any) -> Path:
        identity = (self.key, str(signature), codegen.magic_tuple(), numba.__version__, sys.version)
        return folder() / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:40]}.kernel"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            stored = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        if hashlib.sha256(stored[32:]).digest() != stored[:32]:
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(stored[32:]))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            return
        payload, path = serialize.dumps(result._reduce()), self._path(signature, result.codegen)
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch) / path.name
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                draft.replace(path)
