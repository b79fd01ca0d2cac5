"""JAX's threads do not survive a fork, so a forked child would wait for them for ever.

This module does not import JAX, so that `import jaxcox` can load it before any fork.
"""

import os
import sys
from glob import glob


def _started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "_backends", None))


# A child that is first to import jaxcox missed the hook below. Linux shows its lack of threads.
_forked = _started() and len(glob("/proc/self/task/*")) == 1


def _note_fork() -> None:
    global _forked
    _forked = _started()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_note_fork)


def check_not_forked() -> None:
    if _forked:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX would hang in it. Start workers "
            "with `multiprocessing.get_context('spawn')` or 'forkserver', or use threads."
        )
