"""The errors that users are meant to see."""


class UserError(Exception):
    """A mistake that the user can mend. The message is one line, naming the file or key and the cure."""


class Diverged(UserError):
    """Training gave numbers that are not finite. Every host finds that at the same step."""

    def __init__(self, stage: str, step: int) -> None:
        super().__init__(f"the loss or the weights are not finite at {stage} step {step}; lower {stage}.learning_rate")


class Preempted(Exception):
    """Training was asked to stop, and has saved a checkpoint."""
