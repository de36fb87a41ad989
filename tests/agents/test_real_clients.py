"""SDKs and agent frameworks, unchanged, against SmolLM2-135M behind a real server."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import agents
import anthropic
import jsonschema
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.support.http import serving, user
from tests.support.outside import SMOL_TEXT, SMOL_TEXT_LARGER, downloaded
from tests.support.running import load
from tests.support.scripting import turn
from tests.support.tools import past_call

pytestmark = pytest.mark.slow

QUESTION = "What is the weather in Oslo?"


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]
    is_capital: bool


def weather(city: Literal["Oslo", "Paris"]) -> str:
    """Get the weather in a city."""
    return f"It is sunny in {city}."


@pytest.fixture(scope="module")
def smol():
    with pytest.MonkeyPatch.context() as environment, serving(load(downloaded(SMOL_TEXT), "smol")) as api:
        environment.setenv("LANGSMITH_TRACING_V2", "false")
        agents.set_tracing_disabled(True)
        yield api


@pytest.fixture(scope="module")
def untrained():
    with serving(load(downloaded(SMOL_TEXT_LARGER))) as api:
        yield api


def test_the_openai_sdk_parses_and_streams_chats(smol):
    chat, asked = smol.sdk.chat.completions, {"model": "smol", "messages": [user(QUESTION)], "temperature": 0}
    parsed = chat.parse(**asked, response_format=Place).choices[0].message.parsed
    with chat.stream(**asked, response_format=Place) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed is not None
    with chat.stream(**asked, tools=[openai.pydantic_function_tool(Place)], tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Place)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    assert (
        chat.create(model="smol", messages=[user(QUESTION), message, result], max_tokens=8).choices[0].message.content
    )


def test_the_openai_sdk_parses_streams_and_chains_responses(smol):
    responses, asked = smol.sdk.responses, {"model": "smol", "temperature": 0, "max_output_tokens": 60}
    with responses.stream(**asked, input=QUESTION, text_format=Place) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Place)
    first = responses.create(**asked, input="My name is Ada. Say hello.")
    assert "Ada" in responses.create(**asked, input="What is my name?", previous_response_id=first.id).output_text


def test_the_anthropic_sdk_streams_and_parses(smol):
    messages = anthropic.Anthropic(base_url=smol.url, api_key="none").messages
    asked = {"model": "smol", "max_tokens": 60, "extra_body": {"temperature": 0}}
    with messages.stream(**asked, messages=[user("What is the capital of France?")]) as stream:
        assert "Paris" in "".join(stream.text_stream)
    assert isinstance(messages.parse(**asked, messages=[user(QUESTION)], output_format=Place).parsed_output, Place)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_structures_output_and_runs_a_tool(smol, responses):
    model = ChatOpenAI(
        model="smol",
        base_url=f"{smol.url}/v1",
        api_key="none",
        temperature=0,
        max_tokens=60,
        use_responses_api=responses,
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Place, method=method).invoke(QUESTION), Place)
    first, *rest = model.bind_tools([tool(weather)], tool_choice="weather").stream(QUESTION)
    reply = sum(rest, first)
    result = tool(weather).invoke(reply.tool_calls[0])
    assert "sunny" in result.content
    assert model.invoke([HumanMessage(QUESTION), reply, result]).text


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_calls_a_tool_and_answers_in_a_schema(smol, kind):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="none") as client:
            settings = agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
            tools = [agents.function_tool(weather)]
            caller = agents.Agent("caller", model=kind("smol", client), tools=tools, model_settings=settings)
            called = agents.Runner.run_streamed(caller.clone(tool_use_behavior="stop_on_first_tool"), QUESTION)
            async for _ in called.stream_events():
                pass
            writer = agents.Agent("writer", model=kind("smol", client), output_type=Place)
            return called.final_output, (await agents.Runner.run(writer, called.to_input_list())).final_output

    result, answer = asyncio.run(run())
    assert "It is sunny" in result
    assert isinstance(answer, Place)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


NAME, AGE = {"type": "string", "minLength": 2, "maxLength": 12}, {"type": "integer", "minimum": 18, "maximum": 67}
TREE = record(value=AGE, children={"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2})
SCHEMAS = [
    record(person=record(name=NAME, home=record(city=NAME, floor=AGE))),
    record(a={"$ref": "#/$defs/age"}, b={"$ref": "#/$defs/age"}) | {"$defs": {"age": AGE}},
    {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
    record(value={"anyOf": [AGE, NAME, {"type": "null"}, record(ok={"type": "boolean"})]}),
    {"oneOf": [record(kind={"const": "cat"}, age=AGE), record(kind={"const": "dog"}, name=NAME)]},
    record(colour={"enum": ["red", "vert", "青", 3, None]}, tags={"type": "array", "items": {"enum": ["a", "b"]}}),
    record(ratio={"type": "number", "exclusiveMinimum": -0.5, "maximum": 0.75}, even=AGE | {"multipleOf": 2}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    {"type": "array", "prefixItems": [NAME, AGE], "items": {"type": "boolean"}, "minItems": 3, "maxItems": 4},
    {"allOf": [record(name={"type": "string"}), record(age=AGE)]},
]


def test_two_hundred_sampled_replies_validate_or_run_out(smol):
    def sample(schema):
        layout = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        fields = {"n": 20, "temperature": 1, "seed": 0, "max_tokens": 48}
        return smol.chat(messages=[user("Describe someone in JSON.")], response_format=layout, **fields)["choices"]

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(sample, SCHEMAS))
    for schema, choices in zip(SCHEMAS, replies, strict=True):
        assert {choice["finish_reason"] for choice in choices} in ({"stop"}, {"stop", "length"})
        for choice in choices:
            if choice["finish_reason"] == "stop":
                jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.parametrize(
    ("question", "arguments", "result", "fact"),
    [
        ("How deep is the lake?", {"thing": "lake"}, "82 metres", "82"),
        ("Who is on call tonight?", {"thing": "rota"}, '{"on_call": "Ingrid"}', "Ingrid"),
    ],
)
def test_a_model_with_no_syntax_answers_from_a_result_and_does_not_call_again(
    untrained, question, arguments, result, fact
):
    look_up = {"name": "look_up", "parameters": {"type": "object", "properties": {"thing": {"type": "string"}}}}
    asked = turn("assistant", None, tool_calls=[past_call("look_up", json.dumps(arguments))])
    fields = {"messages": [user(question), asked, turn("tool", result)], "temperature": 0, "max_tokens": 30}
    message = untrained.chat(**fields, tools=[{"type": "function", "function": look_up}])["choices"][0]["message"]
    assert "tool_calls" not in message
    assert fact in message["content"]
