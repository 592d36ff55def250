class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy, and no traceback is shown."""


class DivergedError(UserError):
    def __str__(self) -> str:
        return "The model's output is not finite: its training has diverged, or it overflows in fp16."


def describe_failure(error: BaseException) -> str:
    """Returns the error as one sentence on one line."""
    while error.__cause__ and not isinstance(error, UserError):  # a pipeline stage wraps its errors
        error = error.__cause__
    text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split()).rstrip(":.") + "."
