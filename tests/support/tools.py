"""Tools, the calls that models write for them, and replies folded as a client would fold them."""

import json

from tests.support import miniatures, tokenizers

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "北京"]}}, "required": ["city"]}


def tool(name, parameters=None, **fields):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **fields},
    }


WEATHER, CLOCK = tool("weather", CITY), tool("clock")


def tagged(name, arguments=None):
    call = {"name": name} | ({} if arguments is None else {"arguments": arguments})
    return f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"


def past_call(name, arguments, call_id="1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def thinker(folder, opens_thought=False):
    """A miniature with Qwen3's markers and switch, or whose template opens the thought as DeepSeek-R1's does."""
    ending = "<think>\n" if opens_thought else "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = tokenizers.CHATML.replace("assistant\n{% endif %}", "assistant\n" + ending + "{% endif %}")
    tokenizer = tokenizers.byte_level(template.replace("{{ m.content }}", thought + "{{ m.content }}"))
    tokenizer.add_tokens(["<think>", "</think>"])
    return miniatures.text_model(folder, tokenizer=tokenizer)


def token_id(api, text):
    (token,) = api.model.family.tokenizer.encode(text)
    return token


def outcome(api, **fields):
    """Content, reasoning, calls and finish reason, which must be the same streamed and whole."""
    fields = {"max_tokens": 300, "seed": 1, **fields}
    reply = api.chat(**fields)
    message, reason = reply["choices"][0]["message"], reply["choices"][0]["finish_reason"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    whole = (message["content"] or "", message.get("reasoning_content", ""), calls, reason)

    *chunks, last = api.stream(**fields, stream_options={"include_usage": True})
    deltas, streamed = [chunk["choices"][0]["delta"] for chunk in chunks], {}
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        name, arguments = streamed.get(call["index"], ("", ""))
        streamed[call["index"]] = (name + call["function"].get("name", ""), arguments + call["function"]["arguments"])
    texts = ("".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content"))
    assert (*texts, list(streamed.values()), chunks[-1]["choices"][0]["finish_reason"]) == whole
    for key in ("completion_tokens", "completion_tokens_details"):
        assert last["usage"][key] == reply["usage"][key]
    return whole


def named_events(text):
    events = []
    for block in filter(None, text.split("\n\n")):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events
