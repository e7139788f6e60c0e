"""The recipes by name."""


def descriptions() -> dict[str, str]:
    return {}
