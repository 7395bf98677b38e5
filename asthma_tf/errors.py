"""Errors that a user can act on. The commands print these without a traceback."""


class UserError(Exception):
    """The message states the cause and, if there is one, the remedy."""


class SettingsError(UserError, ValueError):
    """An invalid flag value or combination of flags."""


class DataError(UserError):
    """An invalid corpus or manifest."""


class WeightsError(UserError):
    """Pretrained weights that cannot be downloaded, read or verified."""


class RunError(UserError):
    """An invalid run or export directory, or training that cannot continue."""


class UnusableAudio(UserError):
    """A recording that cannot be scored. `reason` is its status. `file_seconds` is NaN unless it is known."""

    def __init__(self, reason: str, file_seconds: float = float("nan")) -> None:
        super().__init__(reason)
        self.reason, self.file_seconds = reason, file_seconds
