"""flashjit as an attention back end of vLLM, which calls `register` by its entry point."""

import logging
from typing import Any

__all__ = ["register"]

_NAME = "FLASHJIT"
_BACKEND = "flashjit._drop_ins.vllm_backend.Backend"


def register() -> Any:
    """Makes `--attention-backend FLASHJIT` known, and returns that member of vLLM's enumeration.

    Every vLLM beside this package calls it, so one that is too old only gives None.
    """
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        add = AttentionBackendEnum.register
    except (ImportError, AttributeError):
        logging.getLogger(__name__).info("this vLLM takes no attention back end by a new name")
        return None
    if _NAME not in AttentionBackendEnum.__members__:
        # A spawned worker unpickles its configuration before it loads the plug-ins.
        add(_NAME, _BACKEND).__reduce_ex__ = lambda protocol: (register, ())
    return AttentionBackendEnum[_NAME]
