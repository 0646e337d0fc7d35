"""The error that users are meant to see."""


class UserError(Exception):
    """A mistake that the user can mend. The message is one line, naming the file or key and the cure."""


class Preempted(Exception):
    """Training was asked to stop, and has saved a checkpoint."""
