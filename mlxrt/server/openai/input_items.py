"""A stored response's input, listed a page at a time."""

from collections.abc import Mapping

from mlxrt.server.job import new_id
from mlxrt.server.openai.responses_request import Item, Part
from mlxrt.server.refusal import Json, Refusal

_PAGE_SIZES = {str(size): size for size in range(1, 101)}
# The fields that are listed as they were given. A hosted tool's call was never kept.
_FIELDS = {
    "message": {"role"},
    "reasoning": set(),
    "function_call": {"call_id", "name", "namespace", "arguments"},
    "custom_tool_call": {"call_id", "name", "namespace", "input"},
    "function_call_output": {"call_id"},
    "custom_tool_call_output": {"call_id"},
}


def with_id(item: Item) -> Item:
    """An id is what the next page starts after."""
    return item if item.id else item.model_copy(update={"id": new_id("item_")})


def page_of(items: list[Item], query: Mapping[str, str]) -> Json:
    size = _PAGE_SIZES.get(query.get("limit", "20"))
    order = query.get("order", "desc")
    if size is None:
        raise Refusal(f"should be from 1 to {len(_PAGE_SIZES)}", field="limit")
    if order not in ("asc", "desc"):
        raise Refusal("should be 'asc' or 'desc'", field="order")
    items = [item for item in items if item.type in _FIELDS]
    if order == "desc":
        items.reverse()
    start = 0
    if "after" in query:
        starts = {item.id: place + 1 for place, item in enumerate(items)}
        if query["after"] not in starts:
            raise Refusal("names no item of this response", field="after")
        start = starts[query["after"]]
    page = items[start : start + size]
    return {
        "object": "list",
        "data": [_listed(item) for item in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": start + size < len(items),
    }


def _listed(item: Item) -> Json:
    fields = item.model_dump(include={"id", "type", *_FIELDS[item.type]}, exclude_none=True)
    fields["status"] = "completed"
    if item.type == "message":
        fields["content"] = _listed_parts(item.content, is_output=item.role == "assistant")
    elif item.type == "reasoning":
        fields["summary"] = [{"type": "summary_text", "text": item.thoughts()}]
    elif isinstance(item.output, list):
        fields["output"] = _listed_parts(item.output, is_output=False)
    elif item.output is not None:
        fields["output"] = item.output
    return fields


def _listed_parts(content: str | list[Part] | None, *, is_output: bool) -> list[Json]:
    parts = [Part(type="text", text=content)] if isinstance(content, str) else content or []
    listed: list[Json] = []
    for part in parts:
        text = part.text or part.refusal or ""
        if part.type == "input_image":  # without its data, as OpenAI lists it
            listed.append({"type": "input_image", "detail": part.detail})
        elif is_output:
            listed.append({"type": "output_text", "text": text, "annotations": []})
        else:
            listed.append({"type": "input_text", "text": text})
    return listed
