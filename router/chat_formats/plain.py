"""The format of a model that has no tool calls, or none that the router can read."""

from collections.abc import Mapping

from moesaic.router.chat.sectioned_format import SectionedFormat


class PlainFormat(SectionedFormat):
    """A format whose answers are text, after thoughts if the template has any. Requests with tools are refused."""

    has_tools = False

    @classmethod
    def matches(cls, template: str, added_ids: Mapping[str, int]) -> bool:
        return True
