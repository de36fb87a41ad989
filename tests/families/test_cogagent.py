import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from manymodal.core.request import RawPrompt
from manymodal.families.cogagent.actions import read_gui_reply
from tests.support.http import error_of, user
from tests.support.pdfs import SCAN, b64, pdf, words
from tests.support.pictures import drawing, image_part
from tests.support.running import alone, greedy, load, tokens_and_scores
from tests.support.scripting import grounded, last_prompt, turn

SCREEN = image_part(drawing("red", size=(2000, 500)))
STEP = "Action: Open it.\nGrounded Operation: LAUNCH(app='Mail', url='None')"


@pytest.fixture
def api(scripted_family):
    return scripted_family("chatglm")


def query(api):
    return last_prompt(api).partition("<|end_of_image|>")[2].removesuffix("<|assistant|>")


def test_platform_and_format_belong_to_one_request(api):
    messages = [user(["Read", SCREEN, "the mail"])]
    api.chat(messages=messages, platform="WIN", format="(Answer in Action-Operation format.)")
    assert query(api) == "Task: Read the mail\nHistory steps: \n(Platform: WIN)\n(Answer in Action-Operation format.)\n"
    api.chat(messages=messages)
    assert query(api).endswith("(Platform: Mac)\n(Answer in Action-Operation-Sensitive format.)\n")


def test_earlier_replies_become_history_and_unused_turns_are_reported(api):
    asked = user(["Read", SCREEN])
    response = api.post(messages=[asked, turn("assistant", STEP), asked])
    assert "History steps: \n0. LAUNCH(app='Mail', url='None')\tOpen it.\n(Platform" in query(api)
    assert "x-manymodal-dropped-turns" not in response.headers
    assert api.post(messages=[turn("system", "Be brief"), asked]).headers["x-manymodal-dropped-turns"] == "1"


def test_a_pdf_gives_only_its_text(api):
    text, scan = ({"type": "file", "file": {"file_data": b64(pdf(page))}} for page in (words("Buy tea"), SCAN))
    api.chat(messages=[user([SCREEN, text])])
    assert "Buy tea" in query(api)
    assert "is a scan" in error_of(api.post(messages=[user([SCREEN, scan])]))["message"]


def test_a_ready_made_query_is_passed_through(api):
    ready = (
        "Task: Read\nHistory steps: \n(Platform: Mobile)\n(Answer in Status-Plan-Action-Operation-Sensitive format.)\n"
    )
    api.chat(messages=[user([ready, SCREEN])], platform="Mobile")
    assert query(api) == ready
    assert error_of(api.post(messages=[user([ready, SCREEN])], platform="WIN"))["param"] == "platform"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"platform": "win"}, "platform"),
        ({"format": {"type": "json"}}, "format"),
        ({"messages": [user("No screenshot")]}, "messages[0]"),
        ({"messages": [user(["Two", SCREEN, SCREEN])]}, "messages[0]"),
        ({"messages": [turn("assistant", "Action: half a step"), user(["Go", SCREEN])]}, "messages[0]"),
    ],
)
def test_what_the_query_cannot_hold_is_refused(api, fields, param):
    assert error_of(api.post(**{"messages": [user(["Go", SCREEN])], **fields}))["param"] == param


def test_an_action_comes_parsed_in_pixels(api):
    reply = (
        "Status: A list at [[000, 100, 500, 900]].\nAction: Click it.\nGrounded Operation: "
        "CLICK(box=[[086,186,311,208]], element_type='Text', element_info='It\\'s [1,2,3,4], ok)')\n<<敏感操作>>"
    )
    label, box = "It's [1,2,3,4], ok)", [172, 93, 622, 104]
    assert grounded(api, reply, messages=[user(["Go", SCREEN])]) == {
        "image": {"width": 2000, "height": 500},
        "boxes": [{"label": None, "box": [0, 50, 1000, 450]}, {"label": label, "box": box}],
        "action": {
            "name": "CLICK",
            "arguments": {"box": box, "element_type": "Text", "element_info": label},
            "description": "Click it.",
            "sensitive": True,
        },
    }
    assert grounded(api, "Nothing to do.", messages=[user(["Go", SCREEN])]) is None


@pytest.mark.parametrize(
    ("operation", "arguments"),
    [
        ("END", {}),
        ("END()", {}),
        ("SCROLL_DOWN(step_count=5, box=[1,2,3,4])", {"step_count": 5, "box": [1, 2, 3, 4]}),
        ("QUOTE_CLIPBOARD(output='__CogName_a__', wait=True)", {"output": "__CogName_a__", "wait": True}),
        ("CLICK(element_info='no box')", None),
        ("CLICK(box=[[5000,2,3,4]])", None),
        ("GESTURE(actions=[KEY_DOWN(key='A')])", {"actions": [{"name": "KEY_DOWN", "arguments": {"key": "A"}}]}),
        ("CLICK(box=[[1,2,3", None),
        ("CLICK(box=[[1,2,3]])", None),
        ("__import__('os').system('true')", None),
        ("TYPE(text=open('x'))", None),
        ("TYPE(text=" + "[" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_operation_grammar(operation, arguments):
    found = read_gui_reply(f"Grounded Operation: {operation}", (1000, 1000))
    assert (found and found["action"]["arguments"]) == arguments


@given(
    st.lists(st.sampled_from(["CLICK", "END", "(", ")", "[", "]", "box", "=", ",", "'", "\\", "7", "1.5", "\n", "é"]))
)
def test_no_operation_makes_the_parser_raise(pieces):
    json.dumps(read_gui_reply("Grounded Operation: " + "".join(pieces), (640, 480)), allow_nan=False)


def test_original_rope_pairs_neighbouring_channels(miniature, tmp_path):
    original = miniature("chatglm")
    folder = shutil.copytree(original, tmp_path / "interleaved")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"original_rope": True}))
    order = torch.arange(8 * 12).view(8, 12)  # four query, two key and two value heads
    order[:6] = order[:6, [0, 3, 1, 4, 2, 5, *range(6, 12)]]
    for shard in original.glob("*.safetensors"):
        tensors = {n: x[order.flatten()] if "self_attention.query" in n else x for n, x in load_file(shard).items()}
        save_file(tensors, folder / shard.name)
    first, second = (alone(model, greedy(model, RawPrompt("Hello there"))) for model in map(load, (original, folder)))
    assert tokens_and_scores(first) == tokens_and_scores(second)
