import threading

import pytest
import torch

from sparsekit.host.concurrency import complete, in_new_thread


def test_an_interrupted_step_is_finished_and_the_interrupt_is_not_lost():
    attempts = []

    def step():
        attempts.append(True)
        if len(attempts) < 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        complete(step)
    assert len(attempts) == 3


def test_a_new_thread_has_no_modes_and_passes_errors_on():
    with torch.autocast("cpu"):
        assert not in_new_thread(lambda: torch.is_autocast_enabled("cpu"))
    with pytest.raises(ZeroDivisionError):
        in_new_thread(lambda: 1 / 0)


def test_where_no_thread_can_start_the_caller_does_the_work(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_new_thread(threading.get_ident) == threading.get_ident()
