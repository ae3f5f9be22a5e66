"""Expected failures. Each message is one line that gives the subject, the value and the fix."""


class RtfuseError(Exception):
    """A failure at run time. The command line prints it and exits with `exit_status`."""

    exit_status = 1


class InputError(RtfuseError, ValueError):
    """A file, array, setting or option that cannot be used as provided."""

    exit_status = 2


class RegistrationError(RtfuseError):
    """No reliable registration between two cameras was found."""


class UnregisteredInputError(InputError, RegistrationError):
    """Files or arrays need a calibration, because registration from the scene failed."""


class BackendError(RtfuseError):
    """An inference back end failed."""


class UnreadableImage(InputError):
    """One image file cannot be decoded. A batch may skip it and continue."""


class DeviceLost(RtfuseError):
    """A camera is absent or has stopped responding. The pipeline closes it and retries."""


class FrameDropped(RtfuseError):
    """One frame was unusable, and the source can still be read. `reason` names its drop counter."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"frame dropped: {reason}")
        self.reason = reason


class EndOfStream(RtfuseError):
    """A finite source has delivered its last frame."""
