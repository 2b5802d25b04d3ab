"""The Responses API's kinds of tools, as the plain functions that chat templates know.

A tool in a namespace is named `namespace.name`. A `custom` tool is a function with one text argument.
"""

from collections.abc import Iterator

from megarl.agents.apis.fields import arguments_text, objects, optional, required
from megarl.chat.message import Json, ToolCall

CUSTOM_ARGUMENT = "input"
_DEFAULT_NAMESPACE = "functions"


def full_name(item: Json, where: str) -> str:
    """The name by which the model knows the tool that `item` is or calls."""
    namespace, name = optional(item, "namespace", str, where), required(item, "name", str, where)
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def as_functions(body: Json) -> list[Json]:
    """The request's tools. A hosted one is left as it is, to be refused."""
    functions = []
    for tool, where in _tools(body):
        if tool.get("type") == "custom":
            grammar = (optional(tool, "format", dict, where) or {}).get("definition")
            text = {
                "type": "string",
                **({"description": f"It follows this grammar:\n{grammar}"} if grammar else {}),
            }
            schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
            tool = tool | {"type": "function", "parameters": schema}
        functions.append(tool | {"name": full_name(tool, where)} if tool.get("type") == "function" else tool)
    return functions


def call_item(body: Json, call: ToolCall) -> Json:
    """The output item for a call, in the form of the tool that it names."""
    tool = next((tool for tool, where in _tools(body) if full_name(tool, where) == call.name), {})
    item = {"call_id": call.id, "name": tool.get("name", call.name), "status": "completed"}
    item |= {"namespace": tool["namespace"]} if tool.get("namespace") else {}
    if tool.get("type") != "custom":
        return {"type": "function_call", "id": f"fc_{call.id}", **item, "arguments": arguments_text(call)}
    text = call.arguments.get(CUSTOM_ARGUMENT)
    return {
        "type": "custom_tool_call",
        "id": f"ctc_{call.id}",
        **item,
        "input": text if isinstance(text, str) else arguments_text(call),
    }


def _tools(body: Json) -> Iterator[tuple[Json, str]]:
    """Each tool with its path, also from `additional_tools` items. One in a namespace gets `namespace`."""
    items = objects(body, "input") if isinstance(body.get("input"), list) else []
    for holder, path in [(body, ""), *(item for item in items if item[0].get("type") == "additional_tools")]:
        for tool, where in objects(holder, "tools", path):
            if tool.get("type") != "namespace":
                yield tool, where
                continue
            namespace = {"namespace": required(tool, "name", str, where)}
            yield from ((member | namespace, place) for member, place in objects(tool, "tools", where))
