class UnsupportedError(ValueError):
    """A call that FLA accepts and Tercet cannot run. It is raised before any work.

    `reason` is a short, stable name for the cause; the message gives the details.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason

    def __str__(self) -> str:
        return str(self.args[1])
