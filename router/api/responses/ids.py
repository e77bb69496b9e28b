"""The ids of responses and their items. An item's id contains its response's, so items need no index of their own."""

import secrets


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, position: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{position}"


def response_id_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]
