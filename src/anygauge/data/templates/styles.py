"""The named templates, as a table. Each part of a turn is tokenized on its own. Nearly all are LLaMA-Factory's."""

from dataclasses import dataclass, replace

from anygauge.data.formats.conversation import END_THINK, THINK
from anygauge.data.templates.tool_formats import LLAMA3, MISTRAL, QWEN, QWEN3_5, REACT, ToolFormat

CONTENT, BOS, EOS = "{content}", "{bos}", "{eos}"
ALPACA_OPENING = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)

StyleParts = tuple[str, ...]


@dataclass(frozen=True)
class Style:
    user: StyleParts = (CONTENT,)
    assistant: StyleParts = (CONTENT, EOS)
    system: StyleParts = (CONTENT,)
    prefix: StyleParts = ()
    separator: StyleParts = ()  # after an answer that is not the last. It does not train
    call: StyleParts = ()  # an answer that calls tools, if that is not like any other
    result: StyleParts = ()  # what the tools return, if that is not like a question
    tools: ToolFormat | None = REACT
    default_system: str = ""
    needs: StyleParts = ()  # tokens that the tokenizer must have
    end: str = ""  # the token that ends an answer, if that is not EOS
    end_becomes_eos: bool = False
    document_end: str = ""  # the token after a plain text, if that is not EOS
    system_in_question: bool = False
    ends_once: bool = False  # only the last answer is followed by EOS, though each is taught to predict it
    reasons: bool = False  # an answer without reasoning gets an empty block of it
    thought: StyleParts = (THINK, END_THINK)  # what stands before and after the reasoning
    opens_empty_thought: bool = True  # or that block is only its end

    @property
    def empty_thought(self) -> str:
        return self.thought[0] * self.opens_empty_thought + self.thought[1]


def _closed_by(end: str, system: str, user: str, assistant: str, after: str = "") -> Style:
    """Each turn opens with its role's marker, and closes with `end`."""
    closed = CONTENT + end + after
    asks = user + closed + assistant
    return Style((asks,), (closed,), (system + closed,), needs=(end,), end=end, end_becomes_eos=True)


_CHATML = Style(
    system=("<|im_start|>system\n{content}<|im_end|>\n",),
    user=("<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n",),
    assistant=("{content}<|im_end|>\n",),
    needs=("<|im_start|>", "<|im_end|>"),
    end="<|im_end|>",
)
_CHATML_WITH_TOOL_ROLE = replace(
    _CHATML, result=("<|im_start|>tool\n{content}<|im_end|>\n<|im_start|>assistant\n",), end_becomes_eos=True
)
_QWEN = replace(
    _CHATML,
    result=("<|im_start|>user\n<tool_response>\n{content}\n</tool_response><|im_end|>\n<|im_start|>assistant\n",),
    tools=QWEN,
    end_becomes_eos=True,
)
_DEEPSEEK3 = Style(prefix=(BOS,), user=("<\uff5cUser\uff5c>{content}<\uff5cAssistant\uff5c>",))
_LLAMA2 = Style(
    user=(BOS, "[INST] {content} [/INST]"), system=("<<SYS>>\n{content}\n<</SYS>>\n\n",), system_in_question=True
)
_LLAMA3_TURN = "<|start_header_id|>{}<|end_header_id|>\n\n{{content}}<|eot_id|>"
_LLAMA3_ASKS = "<|start_header_id|>assistant<|end_header_id|>\n\n"
_MINISTRAL = Style(
    prefix=(BOS,),
    user=("[INST]{content}[/INST]",),
    system=("{content}\n\n",),
    call=("[TOOL_CALLS]{content}", EOS),
    result=('[TOOL_RESULTS]{"content": {content}}[/TOOL_RESULTS]',),
    tools=MISTRAL,
    system_in_question=True,
)
_GEMMA = replace(
    _closed_by("<end_of_turn>", "", "<start_of_turn>user\n", "<start_of_turn>model\n", "\n"),
    prefix=(BOS,),
    system=("{content}\n\n",),
    result=("<start_of_turn>tool\n{content}<end_of_turn>\n<start_of_turn>model\n",),
    system_in_question=True,
)
_GLM4 = Style(
    prefix=("[gMASK]<sop>",),
    system=("<|system|>\n{content}",),
    user=("<|user|>\n{content}<|assistant|>",),
    assistant=("\n{content}",),
    tools=None,
    needs=("<|user|>", "<|assistant|>"),
    ends_once=True,
)
_GRANITE_ROLE = "<|start_of_role|>{}<|end_of_role|>"
_GRANITE = replace(
    _closed_by("<|end_of_text|>", *(*map(_GRANITE_ROLE.format, ("system", "user", "assistant")), "\n")),
    end_becomes_eos=False,
)

STYLES = {
    "default": Style(
        system=("System: {content}", EOS, "\n"),
        user=("Human: {content}", EOS, "\nAssistant:"),
        assistant=(CONTENT, EOS, "\n"),
    ),
    "alpaca": Style(
        user=("### Instruction:\n{content}\n\n### Response:\n",),
        assistant=(CONTENT, EOS, "\n\n"),
        default_system=ALPACA_OPENING.format(""),
    ),
    "plain": Style(system=("{content}\n",), assistant=(" {content}", EOS), tools=None),
    "empty": Style(assistant=(CONTENT,)),
    "chatml": _CHATML_WITH_TOOL_ROLE,
    "chatml_de": replace(
        _CHATML_WITH_TOOL_ROLE, default_system="Du bist ein freundlicher und hilfsbereiter KI-Assistent."
    ),
    "baichuan": Style(
        user=("<reserved_102>", CONTENT, "<reserved_103>"),
        assistant=(CONTENT,),
        needs=("<reserved_102>", "<reserved_103>"),
        ends_once=True,
    ),
    "bailing_v2": Style(
        system=("<role>SYSTEM</role>{content}<|role_end|>",),
        user=("<role>HUMAN</role>{content}<|role_end|><role>ASSISTANT</role>",),
        assistant=("{content}<|role_end|>",),
        tools=None,
        needs=("<|role_end|>",),
        end="<|role_end|>",
        ends_once=True,
    ),
    "cpm": Style(prefix=(BOS,), user=("<用户>{content}<AI>",)),
    "deepseek": Style(prefix=(BOS,), user=("User: {content}\n\nAssistant:",), system=("{content}\n\n",)),
    "deepseek3": _DEEPSEEK3,
    "deepseekcoder": Style(
        prefix=(BOS,),
        user=("### Instruction:\n{content}\n### Response:",),
        assistant=("\n{content}\n<|EOT|>\n",),
        default_system="You are an AI programming assistant, utilizing the DeepSeek Coder model, developed by DeepSeek "
        "Company, and you only answer questions related to computer science. For politically sensitive questions, "
        "security and privacy issues, and other non-computer science questions, you will refuse to answer.\n",
        needs=("<|EOT|>",),
        end="<|EOT|>",
    ),
    "deepseekr1": replace(_DEEPSEEK3, reasons=True),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, end_becomes_eos=False, ends_once=True),
    "gemma4": replace(
        _closed_by("<turn|>", "<|turn>system\n<|think|>", "<|turn>user\n", "<|turn>model\n", "\n"),
        prefix=(BOS,),
        tools=None,
        default_system="You are a helpful assistant.",
        reasons=True,
        thought=("<|channel>thought\n", "<channel|>"),
    ),
    "gemma_mindspeed": Style(
        prefix=(BOS,),
        user=_GEMMA.user,
        assistant=(CONTENT,),
        separator=("<end_of_turn>\n",),
        result=_GEMMA.result,
        needs=_GEMMA.needs,
        ends_once=True,
    ),
    "glm4": _GLM4,
    "glm4_7": replace(_GLM4, reasons=True, thought=("<think>", "</think>"), opens_empty_thought=False),
    "glm4_moe": replace(_GLM4, reasons=True),
    "gpt_oss": Style(
        system=("<|start|>system<|message|>{content}<|end|>",),
        user=("<|start|>user<|message|>{content}<|end|><|start|>assistant",),
        assistant=(CONTENT,),
        default_system="You are ChatGPT, a large language model trained by OpenAI.",
        needs=("<|start|>", "<|message|>", "<|end|>"),
        ends_once=True,
        reasons=True,
        thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ),
    "granite3": _GRANITE,
    "granite4": replace(
        _GRANITE,
        result=(_GRANITE_ROLE.format("tool") + "{content}<|end_of_text|>\n<|start_of_role|>assistant\n",),
        default_system="You are Granite, developed by IBM. You are a helpful AI assistant.",
    ),
    "llama2": _LLAMA2,
    "llama2_zh": replace(_LLAMA2, default_system="You are a helpful assistant. 你是一个乐于助人的助手。"),
    "llama3": Style(
        prefix=(BOS,),
        system=(_LLAMA3_TURN.format("system"),),
        user=(_LLAMA3_TURN.format("user") + _LLAMA3_ASKS,),
        assistant=("{content}<|eot_id|>",),
        result=(_LLAMA3_TURN.format("ipython") + _LLAMA3_ASKS,),
        tools=LLAMA3,
        needs=("<|eot_id|>",),
        end="<|eot_id|>",
        end_becomes_eos=True,
        document_end="<|end_of_text|>",
    ),
    "ministral": _MINISTRAL,
    "mistral": replace(
        _MINISTRAL,
        user=("[INST] {content}[/INST]",),
        assistant=(" {content}", EOS),
        call=("[TOOL_CALLS] {content}", EOS),
        result=('[TOOL_RESULTS] {"content": {content}}[/TOOL_RESULTS]',),
    ),
    "mistral_small": replace(
        _MINISTRAL, system=("[SYSTEM_PROMPT]{content}[/SYSTEM_PROMPT]",), system_in_question=False
    ),
    "moonlight": replace(
        _closed_by("<|im_end|>", *(f"<|im_{role}|>{role}<|im_middle|>" for role in ("system", "user", "assistant"))),
        default_system="You are a helpful assistant provided by Moonshot-AI.",
    ),
    "olmo": Style(prefix=(EOS,), user=("<|user|>\n{content}<|assistant|>\n",)),
    "phi": _closed_by("<|end|>", "<|system|>\n", "<|user|>\n", "<|assistant|>\n", "\n"),
    "phi4": _closed_by("<|im_end|>", *(f"<|im_start|>{role}<|im_sep|>" for role in ("system", "user", "assistant"))),
    "phi4_mini": replace(_closed_by("<|end|>", "<|system|>", "<|user|>", "<|assistant|>"), tools=None),
    "qwen": replace(_QWEN, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen3": replace(_QWEN, reasons=True),
    "qwen3_5": replace(_QWEN, tools=QWEN3_5, reasons=True),
    "qwen3_5_nothink": replace(_QWEN, tools=QWEN3_5),
    "qwen3_nothink": _QWEN,
    "qwen_mindspeed": replace(
        _CHATML_WITH_TOOL_ROLE,
        assistant=(CONTENT, EOS),
        separator=("\n",),
        default_system="You are a helpful assistant.",
    ),
    "smollm": _CHATML,
    "smollm2": replace(_CHATML, default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "vicuna": Style(
        user=("USER: {content} ASSISTANT:",),
        default_system="A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions.",
    ),
    "yi": _CHATML,
    "zephyr": Style(
        user=("<|user|>\n{content}", EOS, "<|assistant|>\n"),
        system=("<|system|>\n{content}", EOS),
        default_system="You are Zephyr, a helpful assistant.",
    ),
}
