"""The signatures of thinking blocks.

A client sends a block's signature back with the conversation. If it asked not to be shown the thoughts, the signature
carries them, so that the model still sees them in its next turn. It is neither secret nor a proof of anything.
"""

import base64

_PREFIX = "moesaic:"


def signature_of(hidden_thoughts: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thoughts.encode()).decode()


def thoughts_in(signature: object) -> str:
    """The thoughts that a signature carries. One from another server carries none."""
    if not (isinstance(signature, str) and signature.startswith(_PREFIX)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
