"""A small chat template for each format. They spell the calls out, so that they check the formats' descriptions."""

BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{BAR}DSML{BAR}"
NAME = "{{ c.function.name }}"
JSON = "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
PYTHON_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
TOOLS = "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
RESULT_ID = "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}"
BARE = (
    "{% macro bare(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v.items() %}{{ k }}:{{ bare(w) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for w in v %}{{ bare(w) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% elif v is none %}None{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call, before="", between="", after="", thoughts=("<think>", "</think>"), head=TOOLS):
    text = (
        f"{head}{{% for m in messages %}}[{{{{ m.role }}}}]{RESULT_ID}"
        f"{{% if m.reasoning_content %}}{thoughts[0]}{{{{ m.reasoning_content }}}}{thoughts[1]}{{% endif %}}"
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return text.replace("%}\n", "%}{{ '\\n' }}")  # Jinja drops a line break after a tag


def each(argument):
    return f"{{% for k, v in c.function.arguments.items() %}}{argument}{{% endfor %}}"


def deepseek(words):
    return f"<{BAR}tool {words}{BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


def dsml(block):
    opening = f'<{DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
    arguments = each(f"{opening}{VALUE}</{DSML}parameter>\n")
    call = f'<{DSML}invoke name="{NAME}">\n{arguments}</{DSML}invoke>\n'
    return template(call, f"\n\n<{DSML}{block}>\n", "", f"</{DSML}{block}>")


def glm(gap):
    arguments = each(f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{VALUE}</arg_value>{gap}")
    return template(f"{gap}<tool_call>{NAME}{gap}{arguments}</tool_call>")


def deepseek_json(call, between="", head=TOOLS):
    call = deepseek("call begin") + call + deepseek("call end")
    return template(call, deepseek("calls begin"), between, deepseek("calls end"), head=head)


def kimi(before_call=""):
    call = f"{before_call}<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
    return template(call, "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>")


MISTRAL_THOUGHTS = ("[THINK]", "[/THINK]")
QWEN_ARGUMENTS = each(f"<parameter={{{{ k }}}}>\n{PYTHON_VALUE}\n</parameter>\n")
MINIMAX_ARGUMENTS = each(f'<parameter name="{{{{ k }}}}">{VALUE}</parameter>\n')
# By the name of the format's class, without its last word.
TEMPLATES = {
    "Hermes": template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", between="\n"),
    "Granite": template("{{ c.function | tojson }}", "<|tool_call|>[", ", ", "]"),
    "QwenXml": template(f"<tool_call>\n<function={NAME}>\n{QWEN_ARGUMENTS}</function>\n</tool_call>\n"),
    "Glm": glm(""),
    "GlmLines": glm("\n"),
    # As the real one, it shows no tools, and fails on arguments that are not text.
    "DeepSeekV3": deepseek_json(
        f"function{deepseek('sep')}{NAME}\n```json\n{{{{ '' + c.function.arguments }}}}\n```", "\n", head=""
    ),
    "DeepSeekV31": deepseek_json(NAME + deepseek("sep") + JSON),
    "DsmlV32": dsml("function_calls"),
    "DsmlV4": dsml("tool_calls"),
    "Kimi": kimi(),
    "MiniMax": template(
        f'<invoke name="{NAME}">\n{MINIMAX_ARGUMENTS}</invoke>\n', "\n<minimax:tool_call>\n", "", "</minimax:tool_call>"
    ),
    "MistralList": template(
        "{{ dict(c.function, id=c.id) | tojson }}", "[TOOL_CALLS][", ", ", "]", thoughts=MISTRAL_THOUGHTS
    ),
    "MistralId": template(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{JSON}", thoughts=MISTRAL_THOUGHTS),
    "Mistral": template(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", thoughts=MISTRAL_THOUGHTS),
    "Gemma": template(
        f"<|tool_call>call:{NAME}{{{{ bare(c.function.arguments) }}}}<tool_call|>",
        after="<|tool_response>",
        thoughts=("<|channel>thought\n", "\n<channel|>"),
        head=BARE + TOOLS,
    ),
}
