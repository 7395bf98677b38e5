import pytest

from asthma_tf.training.checkpoints import TrainingState

HISTORY = [
    {"epoch": 1, "dev_au_pr": 0.5, "dev_loss": 0.7},
    {"epoch": 2, "dev_au_pr": 0.8, "dev_loss": 0.6},
    {"epoch": 3, "dev_au_pr": 0.8, "dev_loss": 0.4},
    {"epoch": 4, "dev_au_pr": 0.7, "dev_loss": 0.1},
]


def test_best_epoch_tie_is_broken_by_lower_dev_loss():
    assert TrainingState(max_epochs=100, patience=2, history=HISTORY).best_epoch == 3


def test_fixed_schedule_keeps_last_epoch():
    assert TrainingState(max_epochs=4, patience=None, history=HISTORY).best_epoch == 4


@pytest.mark.parametrize(
    ("max_epochs", "patience", "expected"), [(100, 2, True), (4, 9, True), (5, 3, False)]
)
def test_training_ends_at_max_epochs_or_patience_after_first_best_epoch(max_epochs, patience, expected):
    assert TrainingState(max_epochs, patience, HISTORY).is_finished is expected


def test_early_stopping_starts_after_warmup():
    state = TrainingState(100, 1, HISTORY[:3], warmup_epochs=3)
    assert (state.best_epoch, state.is_finished) == (3, False)
    state.history = HISTORY
    assert (state.best_epoch, state.is_finished) == (4, False)
    state.history = [*HISTORY, HISTORY[0] | {"epoch": 5}]
    assert (state.best_epoch, state.is_finished) == (4, True)
