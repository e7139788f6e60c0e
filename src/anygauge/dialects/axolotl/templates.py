"""Axolotl's named chat templates. As Jinja, an answer trains up to its end token, as it does there."""

import json

from anygauge.dialects.reading import Reading


def _turns(start: str, role_end: str, end: str, bos: bool = False, trim: bool = False, model: str = "assistant") -> str:
    role = f'({json.dumps(model)} if each.role == "assistant" else each.role)'
    turn = f"{json.dumps(start)} + {role} + {json.dumps(role_end)} + each.content{' | trim' * trim} + {json.dumps(end)}"
    asks = "{% if add_generation_prompt %}{{ " + json.dumps(start + model + role_end) + " }}{% endif %}"
    return "{{ bos_token }}" * bos + "{% for each in messages %}{{ " + turn + " }}{% endfor %}" + asks


_SYSTEM_IN_QUESTION = (
    '{% if messages[0].role == "system" %}{% set messages = [{"role": "user", '
    '"content": messages[0].content + "\\n\\n" + messages[1].content | trim}] + messages[2:] %}{% endif %}'
)
_GEMMA = _SYSTEM_IN_QUESTION + _turns("<start_of_turn>", "\n", "<end_of_turn>\n", bos=True, trim=True, model="model")
_WRITTEN = {
    "chatml": _turns("<|im_start|>", "\n", "<|im_end|>\n"),
    "llama3": _turns("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", bos=True, trim=True),
    "phi_3": _turns("<|", "|>\n", "<|end|>\n", bos=True),
    "phi_35": _turns("<|", "|>\n", "<|end|>\n"),
    "gemma": _GEMMA,
    "gemma3": _GEMMA,
}
# Each is a copy of what that family is published with.
_OF_A_FAMILY = """aya cohere command_a deepseek_v2 deepseek_v3 exaone exaone4 falcon_h1 gemma3n gemma4 gemma4_unified
jamba llama4 mistral_v1 mistral_v2v3 mistral_v3_tekken mistral_v7_tekken nemotron_h phi_4 qwen3 qwen3_5 qwen_25"""
_OWN = "the model's own is used. If a base model has none, give one in data.template, or it gets Alpaca's"
_QWENS_SYSTEM = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."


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
        owner.change("chat_template", f"it stands for that family's own template, so {_OWN}")
        job.settings["data.system"] = _QWENS_SYSTEM if name == "qwen_25" else None  # a base model's has another
    elif name not in _WRITTEN:
        owner.refuse("chat_template", "we lack it. Give its Jinja file in data.template")
    return _WRITTEN.get(name)
