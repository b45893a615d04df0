"""The `encrypted_content` of a reasoning item, which a client stores and sends back.

It is only encoded: the client is shown the same thoughts as text.
"""

import base64

_PREFIX = "mlxrt1:"  # with the format's version


def seal(thoughts: str) -> str:
    return _PREFIX + base64.b64encode(thoughts.encode()).decode()


def unseal(content: str) -> str:
    """Empty for another server's, which a history may hold too."""
    if not content.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
