"""The data sets that LLaMA-Factory's own dataset_info.json names, for a job that has no such file."""

from typing import Any

_CHAT = {"formatting": "sharegpt"}
_TOOLS = _CHAT | {"columns": {"messages": "conversations", "tools": "tools"}}
_PAIRS = _CHAT | {"ranking": True, "columns": {"messages": "conversations", "chosen": "chosen", "rejected": "rejected"}}
_IMAGES = _CHAT | {"columns": {"messages": "messages", "images": "images"}}


def _columns(prompt: str, response: str | None = None, **others: str) -> dict[str, Any]:
    return {"columns": {"prompt": prompt, "response": response, **others}}


def _messages(column: str = "messages") -> dict[str, Any]:
    return _CHAT | {"columns": {"messages": column}}


_ON_THE_HUB: dict[str, tuple[str, dict[str, Any]]] = {
    "alpaca_en": ("llamafactory/alpaca_en", {}),
    "alpaca_zh": ("llamafactory/alpaca_zh", {}),
    "alpaca_gpt4_en": ("llamafactory/alpaca_gpt4_en", {}),
    "alpaca_gpt4_zh": ("llamafactory/alpaca_gpt4_zh", {}),
    "glaive_toolcall_en": ("llamafactory/glaive_toolcall_en", _TOOLS),
    "glaive_toolcall_zh": ("llamafactory/glaive_toolcall_zh", _TOOLS),
    "glaive_toolcall_100k": ("hiyouga/glaive-function-calling-v2-sharegpt", _TOOLS),
    "lima": ("llamafactory/lima", _CHAT),
    "guanaco": ("JosephusCheung/GuanacoDataset", {}),
    "belle_2m": ("BelleGroup/train_2M_CN", {}),
    "belle_1m": ("BelleGroup/train_1M_CN", {}),
    "belle_0.5m": ("BelleGroup/train_0.5M_CN", {}),
    "belle_dialog": ("BelleGroup/generated_chat_0.4M", {}),
    "belle_math": ("BelleGroup/school_math_0.25M", {}),
    "open_platypus": ("garage-bAInd/Open-Platypus", {}),
    "codealpaca": ("sahil2801/CodeAlpaca-20k", {}),
    "openorca": ("Open-Orca/OpenOrca", _columns("question", "response", system="system_prompt")),
    "slimorca": ("Open-Orca/SlimOrca", _CHAT),
    "mathinstruct": ("TIGER-Lab/MathInstruct", _columns("instruction", "output")),
    "firefly": ("YeungNLP/firefly-train-1.1M", _columns("input", "target")),
    "webqa": ("suolyer/webqa", _columns("input", "output")),
    "webnovel": ("zxbsmk/webnovel_cn", {}),
    "nectar_sft": ("AstraMindAI/SFT-Nectar", {}),
    "adgen_train": ("HasturOfficial/adgen", _columns("content", "summary")),
    "adgen_eval": ("HasturOfficial/adgen", _columns("content", "summary") | {"split": "validation"}),
    "sharegpt_hyper": ("totally-not-an-llm/sharegpt-hyperfiltered-3k", _CHAT),
    "sharegpt4": ("shibing624/sharegpt_gpt4", _CHAT),
    "ultrachat_200k": ("HuggingFaceH4/ultrachat_200k", _messages() | {"split": "train_sft"}),
    "agent_instruct": ("THUDM/AgentInstruct", _CHAT),
    "lmsys_chat": ("lmsys/lmsys-chat-1m", _messages("conversation")),
    "evol_instruct": ("WizardLM/WizardLM_evol_instruct_V2_196k", _CHAT),
    "stem_zh": ("hfl/stem_zh_instruction", {}),
    "ruozhiba_gpt4": ("hfl/ruozhiba_gpt4_turbo", {}),
    "neo_sft": ("m-a-p/neo_sft_phase2", _CHAT),
    "magpie_pro_300k": ("Magpie-Align/Magpie-Pro-300K-Filtered", _CHAT),
    "magpie_ultra": ("argilla/magpie-ultra-v0.1", _columns("instruction", "response")),
    "web_instruct": ("TIGER-Lab/WebInstructSub", _columns("question", "answer")),
    "openo1_sft": ("llamafactory/OpenO1-SFT", _columns("prompt", "response")),
    "open_thoughts": ("llamafactory/OpenThoughts-114k", _messages()),
    "open_r1_math": ("llamafactory/OpenR1-Math-94k", _messages()),
    "chinese_r1_distill": ("Congliu/Chinese-DeepSeek-R1-Distill-data-110k-SFT", {}),
    "oasst_de": ("mayflowergmbh/oasst_de", {}),
    "dolly_15k_de": ("mayflowergmbh/dolly-15k_de", {}),
    "alpaca-gpt4_de": ("mayflowergmbh/alpaca-gpt4_de", {}),
    "dpo_mix_en": ("llamafactory/DPO-En-Zh-20k", _PAIRS | {"subset": "en"}),
    "dpo_mix_zh": ("llamafactory/DPO-En-Zh-20k", _PAIRS | {"subset": "zh"}),
    "coig_p": ("m-a-p/COIG-P", _PAIRS),
    "ultrafeedback": (
        "llamafactory/ultrafeedback_binarized",
        _columns("instruction", chosen="chosen", rejected="rejected") | {"ranking": True},
    ),
    "orca_pairs": (
        "Intel/orca_dpo_pairs",
        _columns("question", chosen="chosen", rejected="rejected", system="system") | {"ranking": True},
    ),
    "refinedweb": ("tiiuae/falcon-refinedweb", _columns("content")),
    "wikipedia_en": ("olm/olm-wikipedia-20221220", _columns("text")),
    "wikipedia_zh": ("pleisto/wikipedia-cn-20230720-filtered", _columns("completion")),
    "pile": ("monology/pile-uncopyrighted", _columns("text")),
    "skypile": ("Skywork/SkyPile-150B", _columns("text")),
    "fineweb": ("HuggingFaceFW/fineweb", _columns("text")),
    "fineweb_edu": ("HuggingFaceFW/fineweb-edu", _columns("text")),
    "starcoder_python": ("bigcode/starcoderdata", _columns("content") | {"folder": "python"}),
}
_IN_ITS_DATA_FOLDER: dict[str, dict[str, Any]] = {
    "identity.json": {},
    "alpaca_en_demo.json": {},
    "alpaca_zh_demo.json": {},
    "glaive_toolcall_en_demo.json": _TOOLS,
    "glaive_toolcall_zh_demo.json": _TOOLS,
    "dpo_en_demo.json": _PAIRS,
    "dpo_zh_demo.json": _PAIRS,
    "kto_en_demo.json": _CHAT | {"columns": {"messages": "messages", "kto_tag": "label"}},
    "wiki_demo.txt": _columns("text"),
    "c4_demo.jsonl": _columns("text"),
    "mllm_demo.json": _IMAGES,
    "mllm_video_demo.json": _CHAT | {"columns": {"messages": "messages", "videos": "videos"}},
    "mllm_audio_demo.json": _CHAT | {"columns": {"messages": "messages", "audios": "audios"}},
}

KNOWN = {name: {"hf_hub_url": hub_id} | entry for name, (hub_id, entry) in _ON_THE_HUB.items()} | {
    file.partition(".")[0]: {"file_name": file} | entry for file, entry in _IN_ITS_DATA_FOLDER.items()
}
