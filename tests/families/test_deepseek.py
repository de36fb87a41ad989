import shutil

import pytest
from PIL import Image

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.request import RawPrompt, Request
from manymodal.families.base import FamilyOptions
from manymodal.families.deepseek_v2.tool_template import CALLS_BEGIN, TOOL_TEMPLATE
from manymodal.families.deepseek_v2.v3 import DeepseekV3Family
from tests.support.http import error_of, user
from tests.support.pictures import drawing, image_part
from tests.support.scripting import grounded, last_job, last_prompt, turn
from tests.support.tokenizers import CHATML

WIDE = image_part(drawing("red", size=(999, 333)))
ONE_TILE = 3 * 4 + 1 + 3 * 4


@pytest.fixture
def api(scripted_family):
    return scripted_family("deepseek_vl_v2")


def lengths(api, *parts):
    api.chat(messages=[user([*parts, "Look"])])
    return [span.length for span in last_job(api).prompt.media]


def test_a_raw_prompt_gets_one_start_token(scripted_family):
    family = scripted_family("deepseek_v2").model.family
    assert family.build_inputs(Request(RawPrompt("Hello"))).token_ids == [0, *family.tokenizer.encode("Hello")]


@pytest.mark.parametrize(("telltales", "is_mended"), [("```json", True), ("```json </think>", False), ("", False)])
def test_only_v3s_own_template_is_mended_for_tools_and_not_r1s_or_v3_1s(miniature, tmp_path, telltales, is_mended):
    folder = shutil.copytree(miniature("deepseek_v3"), tmp_path / "v3")
    (folder / "chat_template.jinja").write_text(f"{{# {CALLS_BEGIN} {telltales} #}}{CHATML}")
    sources = DeepseekV3Family(Checkpoint(folder), FamilyOptions()).template_sources()
    assert sources.get("tool_use") == (TOOL_TEMPLATE if is_mended else None)


def test_images_are_tiled_unless_there_are_three_or_detail_is_low(api):
    assert lengths(api, WIDE, WIDE) == [3 * 4 + 1 + 3 * 7] * 2
    assert lengths(api, WIDE, WIDE, WIDE) == [ONE_TILE] * 3
    assert lengths(api, image_part(drawing("red", size=(999, 333)), detail="low")) == [ONE_TILE]


def test_strips_are_padded_and_even_a_sliver_is_seen(api):
    assert lengths(api, image_part(drawing("red", size=(20, 300)))) == [3 * 4 + 1 + 6 * 4]
    lengths(api, image_part(Image.new("RGB", (10000, 10), "red")))
    assert [int(view[0].max()) for view in last_job(api).prompt.media[0].payload] == [255, 255]


def test_merged_messages_keep_their_own_images(api):
    api.chat(messages=[user(["first", WIDE]), user(["second", WIDE])])
    assert "<|User|>: \nfirst\n\n\nsecond" in last_prompt(api).replace("<image>", "")
    assert "first\n\n<image>" in last_prompt(api)


def test_turns_that_the_format_lacks_are_merged_in_place(api):
    api.chat(messages=[turn("system", "A"), user("B"), turn("assistant", "C"), turn("system", "D"), user("E")])
    expected = "<|endoftext|>A<|User|>: B\n\n<|Assistant|>:C<|im_end|><|User|>: D\n\nE\n\n<|Assistant|>:"
    assert last_prompt(api) == expected
    assert error_of(api.post(messages=[turn("system", [WIDE]), user("B")]))["param"] == "messages[0].content[0]"


def test_markers_can_be_typed_and_boxes_come_back_in_pixels(api):
    reply = "<|ref|>two cats<|/ref|><|det|>[[0, 0, 999, 999], [100, 300, 200, 600]]<|/det|>"
    found = grounded(api, reply, messages=[user([WIDE, "<|ref|>two cats<|/ref|>"])])
    assert api.model.family.controls.id_of("<|ref|>") in last_job(api).prompt.token_ids
    assert found["boxes"] == [{"label": "two cats", "box": box} for box in ([0, 0, 999, 333], [100, 100, 200, 200])]
