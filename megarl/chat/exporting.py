"""Jinja preambles for an exported chat template, so that it renders exactly what the run trained on.

They repeat in Jinja what `adapting.py` does for a template that lacks support for tools or for some roles.
"""

from collections.abc import Collection, Mapping
from typing import Any

from megarl.chat.adapting import TOOL_INSTRUCTION

_TOOLS = """\
{%- if tools %}
    {%- set lines = namespace(text=INSTRUCTION) %}
    {%- for tool in tools %}
        {%- set lines.text = lines.text + '\\n' + tool | tojson(ensure_ascii=true) %}
    {%- endfor %}
    {%- set has_system = messages[0].role == 'system' %}
    {%- set opening = (messages[0].content + '\\n\\n' if has_system else '') + lines.text %}
    {%- set adapted.given = [{'role': 'system', 'content': opening}] + messages[1 if has_system else 0:] %}
{%- endif %}
"""

_CALLS = """\
    {%- if message.tool_calls %}
        {%- for call in message.tool_calls %}
            {%- set function = {'name': call.function.name, 'arguments': call.function.arguments} %}
            {%- set own.text = own.text + ('\\n' if own.text else '') %}
            {%- set own.text = own.text + '<tool_call>' + function | tojson + '</tool_call>' %}
        {%- endfor %}
        {%- set own.message = {'role': message.role, 'content': own.text} %}
    {%- endif %}
"""

_MESSAGES = """\
{%- set adapted = namespace(given=messages, messages=[], joins=false) %}
TOOLS\
{%- for message in adapted.given %}
    {%- set own = namespace(message=message, text=message.content or '') %}
CALLS\
    {%- set is_instruction = loop.first and message.role in ('system', 'developer') %}
    {%- set is_lost = message.role in LOST_ROLES and not is_instruction %}
    {%- if is_instruction and message.role in LOST_ROLES %}
        {%- set own.message = {'role': 'system', 'content': own.text} %}
    {%- elif is_lost and adapted.joins %}
        {%- set own.message = {'role': 'user', 'content': adapted.messages[-1].content + '\\n' + own.text} %}
        {%- set adapted.messages = adapted.messages[:-1] %}
    {%- elif is_lost %}
        {%- set own.message = {'role': 'user', 'content': own.text} %}
    {%- endif %}
    {%- set adapted.messages = adapted.messages + [own.message] %}
    {%- set adapted.joins = is_lost %}
{%- endfor %}
{%- set messages = adapted.messages %}
"""

# For a template that has no system role, as `adapting.strictly_alternating` does.
_ALTERNATING = """\
{%- if messages[0].role == 'system' %}
    {%- set joined = namespace(messages=[]) %}
    {%- for message in messages %}
        {%- set role = 'assistant' if message.role == 'assistant' else 'user' %}
        {%- set follows = joined.messages and joined.messages[-1].role == role %}
        {%- set texts = [joined.messages[-1].content if follows else '', message.content] %}
        {%- set own = {'role': role, 'content': texts | select | join('\\n\\n') or ' '} %}
        {%- set joined.messages = (joined.messages[:-1] if follows else joined.messages) + [own] %}
    {%- endfor %}
    {%- set messages = joined.messages %}
{%- endif %}
"""


def variables_preamble(variables: Mapping[str, Any]) -> str:
    """Makes `data.chat_template_kwargs` the template's defaults."""
    return "".join(
        f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    )


def messages_preamble(
    unsupported_roles: Collection[str], describes_tools: bool, calls_in_content: bool, takes_system: bool
) -> str:
    """Turns unsupported roles into `user`. It may also describe the tools, and write calls as plain text."""
    text = _MESSAGES.replace("LOST_ROLES", repr(sorted(unsupported_roles)))
    text = text.replace("CALLS", _CALLS if calls_in_content else "")
    tools = _TOOLS.replace("INSTRUCTION", repr(TOOL_INSTRUCTION)) if describes_tools else ""
    return text.replace("TOOLS", tools) + ("" if takes_system else _ALTERNATING)
