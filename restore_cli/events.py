"""How the library tells its caller what is going on. It never prints."""

import warnings


class Listener:
    """Override what you want to hear. Calls may come from any thread."""

    def note(self, message: str) -> None:
        """Something that the user should know."""
        warnings.warn(message, stacklevel=4)

    def status(self, message: str) -> None:
        """Why there is a wait."""

    def download(self, name: str, done: int, total: int | None) -> None:
        """Bytes of a checkpoint."""
