class UserError(Exception):
    """Something that the user can put right. The message names the cause and the remedy; no traceback is shown."""


class DivergedError(UserError):
    def __str__(self) -> str:
        return "The model's output is not finite: its training has diverged, or it overflows in fp16."
