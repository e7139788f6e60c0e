"""How the named templates write tools and calls. They are Jinja, so training and the saved template share them."""

from dataclasses import dataclass

from anygauge.data.templates.jinja import literal


@dataclass(frozen=True)
class ToolFormat:
    offer: str  # of `tools`; it follows the system text
    calls: str  # of `calls`
    between_results: str = "\n"


def _says(text: str) -> str:
    return "{{ " + literal(text) + " }}"


def _each_call(body: str, between: str) -> str:
    return "{% for call in calls %}" + body + "{% if not loop.last %}" + _says(between) + "{% endif %}{% endfor %}"


def _call_as_json(key: str) -> str:
    name, arguments = "{{ call.function.name | tojson }}", "{{ call.function.arguments | tojson }}"
    return _says('{"name": ') + name + _says(f', "{key}": ') + arguments + _says("}")


_ARGUMENT = (
    '{{ "  - " + name + " (" }}{{ each.get("type", "") }}'
    '{% if name in parameters.get("required", []) %}, required{% endif %}): {{ each.get("description", "") }}'
    '{% if each.get("enum") %}, should be one of [{{ each["enum"] | join(", ") }}]{% endif %}'
    '{% if each.get("items") %}, where each item should be {{ each["items"].get("type", "") }}{% endif %}{{ "\\n" }}'
)

REACT = ToolFormat(
    offer=_says("You have access to the following tools:\n")
    + '{% for tool in tools %}{% set parameters = tool.function.get("parameters", {}) %}'
    + '{{ "> Tool Name: " + tool.function.name + "\\nTool Description: " }}{{ tool.function.get("description", "") }}'
    + _says("\nTool Args:\n")
    + ('{% for name, each in parameters.get("properties", {}) | items %}' + _ARGUMENT + "{% endfor %}")
    + '{{ "\\n" }}{% endfor %}'
    + _says("Use the following format if using a tool:\n```\nAction: tool name (one of [")
    + "{% for tool in tools %}{{ tool.function.name }}{% if not loop.last %}, {% endif %}{% endfor %}"
    + _says("])\nAction Input: the input to the tool, in a JSON format representing the kwargs ")
    + _says('(e.g. ```{"input": "hello world", "num_beams": 5}```)\n```\n'),
    calls=_each_call(
        'Action: {{ call.function.name + "\\nAction Input: " }}{{ call.function.arguments | tojson }}', "\n"
    ),
)
LLAMA3 = ToolFormat(
    offer=_says("Cutting Knowledge Date: December 2023\nToday Date: ")
    + '{{ strftime_now("%d %b %Y") }}'
    + _says(
        "\n\nYou have access to the following functions. To call a function, please respond with JSON for a function "
        'call. Respond in the format {"name": function name, "parameters": dictionary of argument name and its '
        "value}. Do not use variables.\n\n"
    )
    + '{% for tool in tools %}{{ tool | tojson(indent=4) }}{{ "\\n\\n" }}{% endfor %}',
    calls="{% if calls | length > 1 %}[{% endif %}"
    + _each_call(_call_as_json("parameters"), ", ")
    + "{% if calls | length > 1 %}]{% endif %}",
)
MISTRAL = ToolFormat(
    offer="[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]",
    calls="[" + _each_call(_call_as_json("arguments"), ", ") + "]",
)
QWEN = ToolFormat(
    offer=_says(
        "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n<tools>"
    )
    + '{% for tool in tools %}{{ "\\n" }}{{ tool | tojson }}{% endfor %}'
    + _says(
        "\n</tools>\n\nFor each function call, return a json object with function name and arguments within "
        '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}'
        "\n</tool_call>"
    ),
    calls=_each_call(_says("<tool_call>\n") + _call_as_json("arguments") + _says("\n</tool_call>"), "\n"),
    between_results="\n</tool_response>\n<tool_response>\n",
)
QWEN3_5 = ToolFormat(
    offer=_says("\n\n# Tools\n\nYou have access to the following functions:\n\n<tools>")
    + '{% for tool in tools %}{{ "\\n" }}{{ tool.function | tojson }}{% endfor %}'
    + _says(
        "\n</tools>\n\nIf you choose to call a function ONLY reply in the following format with NO suffix:\n\n"
        "<tool_call>\n<function=example_function_name>\n<parameter=example_parameter_1>\nvalue_1\n</parameter>\n"
        "<parameter=example_parameter_2>\nThis is the value for the second parameter\nthat can span\nmultiple lines\n"
        "</parameter>\n</function>\n</tool_call>\n\n<IMPORTANT>\nReminder:\n- Function calls MUST follow the specified "
        "format: an inner <function=...></function> block must be nested within <tool_call></tool_call> XML tags\n"
        "- Required parameters MUST be specified\n- You may provide optional reasoning for your function call in "
        "natural language BEFORE the function call, but NOT after\n- If there is no function call available, answer "
        "the question like normal with your current knowledge and do not tell the user about function calls\n"
        "</IMPORTANT>"
    ),
    calls=_each_call(
        '{{ "<tool_call>\\n<function=" + call.function.name + ">" }}'
        '{% for name, each in call.function.arguments | items %}{{ "\\n<parameter=" + name + ">\\n" }}'
        '{{ each if each is string else each | tojson }}{{ "\\n</parameter>" }}{% endfor %}'
        + _says("\n</function>\n</tool_call>"),
        "\n",
    ),
    between_results=QWEN.between_results,
)
