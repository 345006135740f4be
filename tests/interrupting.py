"""Stop a training as Ctrl-C does."""

import signal

import pytest

import mpunet_variants as mpv
from mpunet_variants.training.trainer import Trainer


def interrupt(project, monkeypatch, after=5, **options):
    """Train until Ctrl-C arrives in a step."""
    step, calls = Trainer.step, iter(range(after, -1, -1))

    def stepping(*arguments):
        if not next(calls):
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", stepping)
        mpv.train(project, **{"steps": 12} | options)
