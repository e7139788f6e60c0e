"""Axolotl's named chat templates, as Jinja that writes the same text."""

import json

from anygauge.data.templates.tool_formats import QWEN
from anygauge.dialects.reading import Reading


def _asks(text: str) -> str:
    return "{% if add_generation_prompt %}{{ " + json.dumps(text) + " }}{% endif %}"


def _turns(start: str, role_end: str, end: str, bos: bool = False, trim: bool = False, model: str = "assistant") -> str:
    role = f'({json.dumps(model)} if each.role == "assistant" else each.role)'
    turn = f"{json.dumps(start)} + {role} + {json.dumps(role_end)} + each.content{' | trim' * trim} + {json.dumps(end)}"
    turns = "{% for each in messages %}{{ " + turn + " }}{% endfor %}"
    return "{{ bos_token }}" * bos + turns + _asks(start + model + role_end)


def _qwen(system: str = "", answer: str = "{{ said }}", asks: str = "") -> str:
    """`answer` writes `said`. `last.asked` is the place of the last question."""
    usual = json.dumps(system) if system else "none"
    return (
        f'{{% set system = messages[0].content if messages[0].role == "system" else {usual} %}}'
        "{% set offer %}{% if tools %}" + QWEN.offer + "{% endif %}{% endset %}"
        '{% if system is not none or tools %}{{ "<|im_start|>system\\n" }}'
        '{{ offer | trim if system is none else system + offer }}{{ "<|im_end|>\\n" }}{% endif %}'
        "{% set last = namespace(asked=messages | length) %}"
        '{% for each in messages %}{% if each.role == "user" %}{% set last.asked = loop.index0 %}{% endif %}'
        "{% endfor %}{% for each in messages %}"
        '{% if each.role == "assistant" %}{% set said = each.content or "" %}{% set calls = each.tool_calls %}'
        '{{ "<|im_start|>assistant\\n" }}' + answer + '{% if calls %}{{ "\\n" if said }}' + QWEN.calls + "{% endif %}"
        '{{ "<|im_end|>\\n" }}'
        '{% elif each.role == "tool" %}{{ "<|im_start|>user" if loop.first or loop.previtem.role != "tool" }}'
        '{{ "\\n<tool_response>\\n" + each.content + "\\n</tool_response>" }}'
        '{{ "<|im_end|>\\n" if loop.last or loop.nextitem.role != "tool" }}'
        '{% elif each.role != "system" or not loop.first %}'
        '{{ "<|im_start|>" + each.role + "\\n" + each.content + "<|im_end|>\\n" }}{% endif %}{% endfor %}'
        + _asks("<|im_start|>assistant\n")
        + asks
    )


# Only the answers to the last question keep their reasoning, and the chat's last message always has a block.
_QWEN3 = _qwen(
    answer="{% set thought = each.reasoning_content %}"
    '{% if thought is not string and "</think>" in said %}'
    '{% set thought = said.split("</think>")[0].split("<think>")[-1].strip("\\n") %}'
    '{% set said = said.split("</think>")[-1].lstrip("\\n") %}{% endif %}'
    "{% if loop.index0 > last.asked and (thought or loop.index0 == real_last_index | default(loop.length - 1)) %}"
    '{{ "<think>\\n" + (thought or "").strip("\\n") + "\\n</think>\\n\\n" + said.lstrip("\\n") }}'
    "{% else %}{{ said }}{% endif %}",
    asks='{{ "<think>\\n\\n</think>\\n\\n" if add_generation_prompt and enable_thinking is false }}',
)
_SYSTEM_IN_QUESTION = (
    '{% if messages[0].role == "system" %}{% set messages = [{"role": "user", '
    '"content": messages[0].content + "\\n\\n" + messages[1].content | trim}] + messages[2:] %}{% endif %}'
)
_GEMMA = _SYSTEM_IN_QUESTION + _turns("<start_of_turn>", "\n", "<end_of_turn>\n", bos=True, trim=True, model="model")
_GEMMA4 = _turns("<|turn>", "\n", "<turn|>\n", bos=True, trim=True, model="model")
_DEEPSEEKS_USER, _DEEPSEEKS_MODEL = (f"<\uff5c{role}\uff5c>" for role in ("User", "Assistant"))
WRITTEN = {
    "chatml": _turns("<|im_start|>", "\n", "<|im_end|>\n"),
    "falcon_h1": _turns("<|im_start|>", "\n", "<|im_end|>\n", bos=True),
    "llama3": _turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", bos=True, trim=True),
    "llama4": _turns("<|header_start|>", "<|header_end|>\n\n", "<|eot|>", bos=True),
    "phi_3": _turns("<|", "|>\n", "<|end|>\n", bos=True),
    "phi_35": _turns("<|", "|>\n", "<|end|>\n"),
    **dict.fromkeys(("gemma", "gemma3", "gemma3n"), _GEMMA),
    **dict.fromkeys(("gemma4", "gemma4_unified"), _GEMMA4),
    **dict.fromkeys(("qwen3", "qwen3_5"), _QWEN3),
    "qwen_25": _qwen("You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "deepseek_v2": "{{ bos_token }}{% for each in messages %}"
    '{% if each.role == "system" %}{{ each.content + "\\n\\n" }}'
    f'{{% elif each.role == "user" %}}{_DEEPSEEKS_USER}{{{{ each.content }}}}'
    f"{{% else %}}{_DEEPSEEKS_MODEL}{{{{ each.content + eos_token }}}}{{% endif %}}{{% endfor %}}"
    + _asks(_DEEPSEEKS_MODEL),
    "cohere": '{% set names = {"system": "SYSTEM", "user": "USER", "assistant": "CHATBOT"} %}{{ bos_token }}'
    '{% for each in messages %}{{ "<|START_OF_TURN_TOKEN|><|" + names[each.role] + "_TOKEN|>" }}'
    '{{ each.content if each.role == "system" else each.content | trim }}<|END_OF_TURN_TOKEN|>{% endfor %}'
    + _asks("<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>"),
}
# Each is a copy of what that family was once published with.
_OF_A_FAMILY = """aya command_a deepseek_v3 exaone exaone4 jamba mistral_v1 mistral_v2v3 mistral_v3_tekken
mistral_v7_tekken nemotron_h phi_4"""
_OWN = "the model's own is used. If a base model has none, give one in data.template"


def chat_template(job: Reading, owner: Reading) -> str | None:
    """`owner` is the job, or a data set that names its own. None stands for the model's."""
    name = owner["chat_template"] or ("jinja" if owner["chat_template_jinja"] else "tokenizer_default")
    if job.overridden("data.template") or name == "tokenizer_default":
        return None
    if name == "jinja":
        owner.require("chat_template_jinja")
        return str(owner["chat_template_jinja"])
    if name.startswith("tokenizer_default_fallback_"):
        owner.change("chat_template", _OWN)
    elif name in _OF_A_FAMILY.split():
        owner.differ("chat_template", f"it stands for that family's template, which this model may not have. So {_OWN}")
    elif name not in WRITTEN:
        owner.refuse("chat_template", "we lack it. Give its Jinja file in data.template")
    elif name.startswith("gemma4") and job["chat_template_kwargs.enable_thinking"]:
        owner.differ("chat_template", "it does not ask for reasoning here. data.template=auto takes the model's own")
    return WRITTEN.get(name)
