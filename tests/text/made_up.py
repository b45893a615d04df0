"""Small templates for models that do not exist, each with a syntax or a quirk of its own."""

LIST_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|over|>{% endif %}"
JSON = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
TEXT = "{{ m.content }}"


def each_call(body, between=""):
    after = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + body + after + "{% endfor %}"


def each_argument(body, between=""):
    after = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for k, v in f.arguments.items() %}" + body + after + "{% endfor %}"


def template(calls, *, tools=LIST_TOOLS, thought="", beside=TEXT, answer=TEXT, result=TEXT, cue=""):
    return (
        tools
        + "{% for m in messages %}<|turn|>{{ m.role }}\n"
        + ("{% if m.role == 'assistant' %}" + thought + "{% endif %}")
        + ("{% if m.tool_calls %}" + beside + calls)
        + ("{% elif m.role == 'assistant' %}" + answer)
        + ("{% elif m.role == 'tool' %}" + result)
        + "{% else %}{{ m.content }}{% endif %}<|over|>{% endfor %}"
        + ("{% if add_generation_prompt %}<|turn|>assistant\n" + cue + "{% endif %}")
    )


RAW = "{{ v if v is string else v | tojson }}"
HERMES = each_call("<tool_call>" + OBJECT + "</tool_call>")
SYNTAXES = {
    "list": template(
        "<|acts|>[" + each_call(OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ") + "]<|done|>"
    ),
    "numbered": template(
        "<|acts|>[\n  "
        + each_call(
            '{"n": "{{ loop.index0 }}", "do": "{{ f.name }}", "with": ' + JSON + "}", ",\n  "
        )
        + "\n]<|done|>"
    ),
    "keyed": template("<|acts|>[" + each_call('{"{{ f.name }}": ' + JSON + "}", ", ") + "]"),
    "own ids": template(
        "<|acts|>"
        + each_call("<|act|>functions.{{ f.name }}:{{ loop.index0 }}<|args|>" + JSON + "<|acted|>")
        + "<|done|>",
        result="From {{ m.tool_call_id }}: " + TEXT,
    ),
    "id for name": template(
        each_call("<|act|>{{ c.id }}<|args|>" + JSON + "<|acted|>"),
        result="From {{ m.tool_call_id }}: " + TEXT,
    ),
    "function tag": template(each_call("<run={{ f.name }}>" + JSON + "</run>")),
    "one call": template("{% set f = m.tool_calls[0].function %}<|act|>" + OBJECT),
    "name last": template(
        each_call(
            '<|act|>{"arguments": {{ f.arguments | tojson | tojson }}, "name": "{{ f.name }}"}'
        )
    ),
    "fenced": template(each_call("```call\n{{ f.name }} " + JSON + "\n```", "{{ '\n' }}")),
    "words": template("Doing: [" + each_call(OBJECT, ", ") + "]"),
    "tags": template(
        "<x:calls>\n"
        + each_call(
            '<use tool="{{ f.name }}">\n'
            + each_argument('<arg key="{{ k }}">' + RAW + "</arg>\n")
            + "</use>\n"
        )
        + "</x:calls>"
    ),
    "keywords": template(
        "<calls>"
        + each_call(
            "{{ f.name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", "{{ '\n' }}"
        )
        + "</calls>"
    ),
    "own quote": template(
        each_call(
            "<|act|>{{ f.name }}{{ '{' }}"
            + each_argument(
                "{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}", ","
            )
            + "}<|acted|>"
        )
    ),
}

SIGNATURE = """
{%- for t in tools or [] %}def {{ t.function.name }}: {{ t.function.description }}
{% for key, p in t.function.parameters.properties.items() if key != 'description' %}
{{ key }} ({{ p.type if p.type is string else 'any' }}): {{ p.description + '' }}
{{- ' one of ' + p.enum | join(',') if p.enum and p.type == 'string' }}
{{- ' default ' + p.default if p.default is defined }}
{% endfor %}{% endfor %}"""
ALTERNATE = """
{%- for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}{% endif %}
{%- endfor %}"""
QUIRKS = {
    "signatures": template(HERMES, tools=SIGNATURE),
    "no text": template(HERMES, beside=""),
    "no text, alternating": ALTERNATE + template(HERMES, beside=""),
    "needs a list": template(HERMES, tools="{% for t in tools %}{{ t | tojson }}{% endfor %}"),
    "no tools": template(HERMES, tools=""),
    "late system": (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set messages = messages[1:] if system else messages %}" + template(HERMES)
    ).replace("{% else %}{{ m.content }}", "{% else %}{{ system if loop.last }}{{ m.content }}"),
    "plan": template(
        HERMES,
        beside="<|plan|>{{ m.tool_plan }}<|planned|>",
        answer="<|say|>" + TEXT + "<|said|>",
    ),
    "own thinking": template(
        HERMES,
        thought="{% if m.reasoning_content %}<x:muse>{{ m.reasoning_content }}</x:muse>{% endif %}",
        cue="{% if thinking_budget == 0 %}<x:muse></x:muse>{% endif %}",
    ),
    "wrapped answer": template(HERMES, answer="<reply>\n" + TEXT + "\n</reply>"),
    "call as a turn": template(
        "<|over|>call<|role|>{% set f = m.tool_calls[0].function %}" + OBJECT
    ),
}
MADE_UP = {
    **SYNTAXES,
    **QUIRKS,
    # mlx-lm has a parser for this marker, and the arguments are in no form that can be derived.
    "foreign": template(
        "<minimax:tool_call>"
        + each_call("{{ f.name }} " + each_argument("{{ v }} as {{ k }}; "))
        + "</minimax:tool_call>"
    ),
    "writes no calls": template("", tools=LIST_TOOLS + "Call them after <|tool_call|>."),
}
