"""One way to send a conversation to chat, Responses and Messages."""

from manymodal.core.checkpoint import Checkpoint
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from manymodal.loading.source import LoadedModel
from tests.support.http import serving
from tests.support.scripted import ScriptedEngine
from tests.support.scripting import last_prompt, say

CHAT, RESPONSES, MESSAGES = ROUTES = ("chat/completions", "responses", "messages")
UNSEEN = "x-manymodal-unseen"


def scripted_server(folder):
    """For a module's fixture, since starting and stopping a server takes longer than these tests do."""
    checkpoint = Checkpoint(folder)
    family = family_for(checkpoint)(checkpoint, FamilyOptions())
    with serving(LoadedModel("scripted", family, ScriptedEngine(family.context_length))) as api:
        say(api, "Hello there")
        yield api


def send(api, route, turns, **fields):
    limit, conversation = ("max_output_tokens", "input") if route == RESPONSES else ("max_tokens", "messages")
    return api.http.post(f"/v1/{route}", json={"model": api.model.name, conversation: turns, limit: 1, **fields})


def shown(api, route, turns, **fields):
    """The prompt that a scripted model is given, and the reply's headers."""
    response = send(api, route, turns, **fields)
    assert response.status_code == 200, response.text
    return last_prompt(api), response.headers


def refusal(api, route, turns, **fields):
    response = send(api, route, turns, **fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def place(route, turn, part):
    return f"{'input' if route == RESPONSES else 'messages'}[{turn}].content[{part}]"


def tool_loop(route, result):
    """A call to `read`, and its result."""
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "1", "output": result}]
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "read", "input": {}}]}
        return [call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]}]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]}
    return [call, {"role": "tool", "tool_call_id": "1", "content": result}]
