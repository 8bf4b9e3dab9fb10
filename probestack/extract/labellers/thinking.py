"""What a reasoning model says once it has done thinking."""


def after_thinking(response: str) -> str | None:
    """None if the thinking never ends."""
    # Some chat templates put the opening tag in the prompt, so only the closing one is needed.
    _, closed, rest = response.rpartition("</think>")
    if "<think>" in rest:
        return None
    return rest.strip() if closed else response
