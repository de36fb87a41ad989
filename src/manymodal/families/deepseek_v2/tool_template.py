"""The template for DeepSeek-V2.5's conversations with tools."""

import re


def marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


CALLS_BEGIN = marker("tool calls begin")

# V2.5's own template ignores tools, loses a call that comes with text, and is well formed only for a conversation's
# first pair of calls. In this one, [words] stands for a marker.
_TEMPLATE = """\
{{ bos_token }}{% if messages[0].role == 'system' %}{{ messages[0].content }}{{ '\\n\\n' if tools }}{% endif %}\
{% if tools %}{{ '## Tools\\n\\n### Function\\n\\nYou have the following functions available:' }}\
{% for tool in tools %}\
{{ '\\n\\n- `' ~ tool.function.name ~ '`:\\n```json\\n' ~ tool.function | tojson(indent=4) ~ '\\n```' }}\
{% endfor %}{% endif %}\
{% for message in messages %}\
{% set after_result = not loop.first and loop.previtem.role == 'tool' %}\
{% if message.role == 'user' %}[User]{{ message.content }}\
{% elif message.role == 'assistant' %}{{ '[Assistant]' if not after_result }}{{ message.content }}\
{% for call in message.tool_calls %}{{ '[tool calls begin]' if loop.first else '\\n' }}\
{% set arguments = call.function.arguments %}\
[tool call begin]function[tool sep]{{ call.function.name }}\
{{ '\\n```json\\n' ~ (arguments if arguments is string else arguments | tojson) ~ '\\n```' }}[tool call end]\
{{ '[tool calls end]' if loop.last }}{% endfor %}{{ eos_token }}\
{% elif message.role == 'tool' %}{{ '\\n' if after_result else '[tool outputs begin]' }}\
[tool output begin]{{ message.content }}[tool output end]\
{{ '[tool outputs end]' if loop.last or loop.nextitem.role != 'tool' }}{% endif %}{% endfor %}\
{{ '[Assistant]' if add_generation_prompt and (messages | last).role != 'tool' }}"""
TOOL_TEMPLATE = re.sub(r"\[([A-Za-z ]+)\]", lambda match: marker(match[1]), _TEMPLATE)
