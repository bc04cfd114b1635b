"""Keeping transformers' reports and prompts off the screen, for a while."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

from transformers import dynamic_module_utils
from transformers.utils.logging import set_tqdm_hook


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for library in ("transformers", "huggingface_hub"):
            logger = logging.getLogger(library)
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        # Not disable_progress_bar(): that would hide the progress of a long download too.
        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        restore.callback(set_tqdm_hook, hook)
        # trust_remote_code=False does not reach every nested loader. With no time to wait for an
        # answer, those refuse instead of asking.
        wait_s = dynamic_module_utils.TIME_OUT_REMOTE_CODE
        restore.callback(setattr, dynamic_module_utils, "TIME_OUT_REMOTE_CODE", wait_s)
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
        restore.enter_context(warnings.catch_warnings(action="ignore"))
        restore.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield
