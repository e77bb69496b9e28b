"""Finding the chat template of a checkpoint whose tokenizer has none, and making a multimodal one take text."""

from pathlib import Path
from typing import Any

from moesaic.protos.contracts.checkpoint_files import config_sections, read_json
from moesaic.protos.errors import CheckpointError

_BUILT_IN = Path(__file__).parent / "templates"  # by model_type, for the families that come with Python code instead
_PROBE = "probe-of-a-message"
# Put before a template, this turns each message's text into a list of one part. A message with images has parts.
_AS_PARTS = (
    "{% set as_parts = namespace(messages=[]) %}{% for one in messages %}"
    "{% set parts = [{'type': 'text', 'text': one.content}] if one.content is string else one.content %}"
    "{% set as_parts.messages = as_parts.messages + [dict(one, content=parts)] %}"
    "{% endfor %}{% set messages = as_parts.messages %}\n"
)


def fallback_template(folder: Path) -> str | None:
    """The template of a multimodal checkpoint's processor, or else the one that Moesaic has for the family."""
    if (path := folder / "chat_template.json").exists():
        template = read_json(path).get("chat_template")
        if not isinstance(template, str):
            raise CheckpointError(f"{path} has no chat_template that is a string")
        return template
    built_in = {path.stem: path for path in _BUILT_IN.glob("*.jinja")}
    for section in config_sections(folder):
        if found := built_in.get(str(section.get("model_type"))):
            return found.read_text(encoding="utf-8")
    return None


def taking_text(template: str) -> str:
    """The template, adapted if it shows a message's content only when that is a list of parts."""
    if _shows(template, _PROBE) or not _shows(template, [{"type": "text", "text": _PROBE}]):
        return template
    return _AS_PARTS + template


def _shows(template: str, content: Any) -> bool:
    from transformers.utils.chat_template_utils import render_jinja_template

    conversation = [{"role": "user", "content": content}]
    try:
        return _PROBE in str(render_jinja_template([conversation], chat_template=template, bos_token="", eos_token=""))
    except Exception:  # a template can raise anything
        return False
