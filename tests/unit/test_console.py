import logging
import threading

import pytest
from tqdm import tqdm

from asthma_tf import console


class InterruptedLock:
    """A lock whose caller receives Ctrl-C just before acquiring it."""

    release = threading.RLock().release

    def acquire(self):
        raise KeyboardInterrupt


def test_interrupt_in_progress_bar_lock_cannot_break_logging(monkeypatch, capsys):
    monkeypatch.setattr(tqdm, "_lock", InterruptedLock(), raising=False)
    with pytest.raises(RuntimeError, match="un-acquired lock"):
        tqdm.write("the failure that the handler avoids")
    with console.log_to_stdout():
        logging.getLogger("asthma_tf.training").info("epoch 1")
    assert capsys.readouterr().out == "epoch 1\n"
