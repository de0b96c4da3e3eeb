"""A config value that may be a secret."""

from dataclasses import astuple, dataclass
from typing import Any

from trainer import concealment
from trainer.concealment import HIDDEN
from trainer.config.paths import is_local_path


@dataclass(frozen=True, repr=False)
class Secret:
    """A value that must not be written down. A stored config holds `template` for it."""

    value: Any
    template: str  # with `${oc.env:NAME}` where the variable can be read again, and `<hidden>` for the rest
    variables: dict[str, str | None]  # those that it was read from; None if not set
    is_argument: bool  # of a class of the user's, and not one of our own keys

    def __post_init__(self) -> None:
        for text in [*self.variables.values(), *concealment.url_secrets(str(self.value))]:
            if text and not is_local_path(text):
                concealment.remember(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, astuple(self)  # so that a spawned process remembers it too

    def __repr__(self) -> str:
        return repr(self.template)

    def named_values(self, key: str) -> dict[str, str]:
        """The values whose change a resume reports, each under the name that it is reported by."""
        if self.lack(key):
            return {}
        from_variables = {f"The environment variable {name}": str(value) for name, value in self.variables.items()}
        return from_variables or {f"The password or query in {key}": str(self.value)}

    def lack(self, key: str) -> str | None:
        """What the user must do, if this comes from a stored config and its value is not at hand."""
        if unset := [name for name, value in self.variables.items() if value is None]:
            return f"{key} is read from the environment variable {unset[0]}, which is not set."
        if HIDDEN in str(self.value):
            return f"{key} was stored as {self.template}, without what may be secret. Give it again: {key}=..."
        return None


def named_values(secrets: dict[str, Secret]) -> dict[str, str]:
    return {name: value for key, secret in secrets.items() for name, value in secret.named_values(key).items()}
