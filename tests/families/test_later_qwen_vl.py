"""Qwen2.5-VL, Qwen3-VL and Qwen3.5, where they differ from Qwen2-VL."""

import json
import re

import pytest
import torch
import transformers as tf

from manymodal.core.errors import LoadError
from tests.models.test_conformance import assert_agrees_with_transformers, job_for
from tests.support.clips import url_of, video
from tests.support.http import error_of, user
from tests.support.pictures import data_url, drawing, image_part
from tests.support.scripting import grounded, last_job, last_prompt, say, turn
from tests.support.tools import CLOCK, tagged

PHOTO = drawing("red", size=(1000, 500))
FRAMES = [data_url(drawing(colour, size=(70, 60))) for colour in ("red", "blue", "green", "grey", "black")]
FIVE_SECONDS = url_of(video(range(0, 250, 5)))


def times_of_pairs(api, part):
    api.chat(messages=[user([{"type": "video", **part}])])
    prompt = last_job(api).prompt
    return [prompt.positions[span.start][0] - prompt.media[0].start for span in prompt.media]


def test_qwen2_5s_positions_count_two_a_second(scripted_family):
    api = scripted_family("qwen2_5_vl")
    assert times_of_pairs(api, {"video": FRAMES}) == [0, 2, 4]
    assert times_of_pairs(api, {"video": FRAMES, "fps": 3}) == [0, 1, 2]
    assert times_of_pairs(api, {"video": FRAMES, "fps": 0.1}) == [0, 40, 80]
    assert times_of_pairs(api, {"video": FIVE_SECONDS}) == [0, 2, 4, 6, 8]
    assert times_of_pairs(api, {"video": FIVE_SECONDS, "fps": 0.9}) == [0, 5]  # four frames, so 0.8 a second


def test_a_rate_that_would_overflow_them_is_refused(scripted_family):
    response = scripted_family("qwen2_5_vl").post(messages=[user([{"type": "video", "video": FRAMES, "fps": 1e-12}])])
    assert "the frames span 5e+12 seconds" in error_of(response)["message"]


def test_the_same_frames_at_another_rate_share_no_prefix(scripted_family):
    api, keys = scripted_family("qwen2_5_vl"), set()
    for fps in (1, 2):
        times_of_pairs(api, {"video": FRAMES, "fps": fps})
        keys.add(last_job(api).prompt.media[0].key)
    assert len(keys) == 2


def test_qwen3_is_told_each_pairs_time_in_words(scripted_family):
    api = scripted_family("qwen3_vl")
    parts = [{"type": "video", "video": FRAMES}, "A<|video_pad|>", image_part(drawing("red", size=(70, 60)))]
    api.chat(messages=[user([*parts, {"type": "video", "video": FIVE_SECONDS, "fps": 0.9}])])
    framed = re.compile(r"<\|vision_start\|>(<\|(video|image)_pad\|>)+<\|vision_end\|>")
    assert framed.sub(lambda match: f"[{match[0].count('_pad')} {match[2]}]", last_prompt(api)) == (
        "<|im_start|>user\n<0.2 seconds>[4 video]<1.2 seconds>[4 video]<2.0 seconds>[4 video]A<|video_pad|>[20 image]"
        "<0.8 seconds>[140 video]<4.1 seconds>[140 video]<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_awkward_shapes_and_slow_video_agree_with_transformers(miniature, model_type):
    """The first has windows that are cut short on both edges, and the second only such."""
    pictures = [image_part(drawing("red", size=size)) for size in ((230, 200), (28, 420))]
    parts = [*pictures, {"type": "video", "video": FRAMES, "fps": 0.3}, "and", {"type": "video", "video": FRAMES[:3]}]
    assert_agrees_with_transformers(miniature(model_type), {"messages": [user(parts)]})


def test_pictures_are_prepared_as_transformers_prepares_them(scripted_model, miniature, tmp_path):
    folder = miniature("qwen3_vl")
    for path in set(folder.iterdir()) - set(folder.glob("*preprocessor_config.json")):
        (tmp_path / path.name).symlink_to(path)
    size = {"shortest_edge": 4096, "longest_edge": 30_000}
    processor = tf.Qwen2VLImageProcessorPil(size=size, patch_size=16, resample=2, rescale_factor=0.01, image_mean=0.3)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor.to_dict()}))
    family = (model := scripted_model(tmp_path)).family
    inputs = family.reference_media_inputs(
        job_for(model, {"messages": [user([image_part(PHOTO.resize((300, 150)))])]})[0]
    )
    for name, expected in processor([PHOTO.resize((300, 150))], return_tensors="pt").items():
        torch.testing.assert_close(inputs[name], expected)


def test_a_follow_up_prepares_nothing_again(scripted_family):
    api, first = scripted_family("qwen3_5"), user([image_part(PHOTO), {"type": "video", "video": FRAMES}])
    api.chat(messages=[first])
    before = last_job(api).prompt.media
    api.chat(messages=[first, turn("assistant", "Red"), user([{"type": "video", "video": FRAMES[:2]}])])
    after = last_job(api).prompt.media[:-1]
    assert after == before
    assert all(new.payload.pixels is old.payload.pixels for new, old in zip(after, before, strict=True))


def test_a_limit_of_less_than_a_token_stops_the_load(scripted_family):
    with pytest.raises(LoadError, match="max_pixels must be at least 1024"):
        scripted_family("qwen3_vl", max_pixels=784)


def test_qwen2_5s_coordinates_are_pixels_of_the_last_picture_as_it_was_resized(scripted_family):
    reply = (
        '```json\n[\n\t{"bbox_2d": [28, 14, 140, 56], "label": "a {red} \\"cat\\""},\n\t{"point_2d": [280, 70]}\n]\n```'
        '<points x1="14" y1="28" x2="70.0" y2="140" alt="eyes">both eyes</points>'
        '<points x1="0" y1="0" alt="A &amp; B"/>'
    )
    parts = [image_part(PHOTO), image_part(PHOTO, max_pixels=280 * 140), {"type": "video", "video": FRAMES}]
    assert grounded(scripted_family("qwen2_5_vl"), reply, messages=[user(parts)]) == {
        "image": {"width": 1000, "height": 500},
        "boxes": [{"label": 'a {red} "cat"', "box": [100, 50, 500, 200]}],
        "points": [
            {"label": None, "point": [1000, 250]},
            {"label": "both eyes", "point": [50, 100]},
            {"label": "both eyes", "point": [250, 500]},
            {"label": "A & B", "point": [0, 0]},
        ],
        "action": None,
    }


@pytest.mark.parametrize("stream", [False, True])
def test_the_other_apis_give_them_too(scripted_family, stream):
    api, url = scripted_family("qwen3_5"), data_url(PHOTO)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    bodies = {
        "/v1/responses": {"input": [user([{"type": "input_image", "image_url": url}])]},
        "/v1/messages": {"messages": [user([{"type": "image", "source": source}])], "max_tokens": 99},
    }
    say(api, '{"point_2d": [100, 200]}')
    for route, body in bodies.items():
        reply = api.http.post(route, json={"model": api.catalog.default.name, "stream": stream, **body})
        assert '"points":[{"label":null,"point":[100,100]}]' in reply.text


def test_qwen3s_coordinates_run_to_1000_and_what_is_malformed_is_left_out(scripted_family):
    api, asked = (
        scripted_family("qwen3_5"),
        {"messages": [user([image_part(PHOTO), {"type": "video", "video": FRAMES}])]},
    )
    reply = (
        '{"found": [{"bbox_2d": [1200, 400.0, 500, -3], "text_content": "EXIT", "more": {"lit": true}}, '
        '{"point_2d": [[100, 200], [300, 400]], "label": "\\ud800"}, {"bbox_2d": [1, 2, 3]}, {"point_2d": [NaN, 1]}, '
        '{"point_2d": [true, "2"]}, {"point_2d": null}, {"bbox_2d": [1, 2, 3, 4'
    )
    found = grounded(api, reply, **asked)
    assert found["boxes"] == [{"label": "EXIT", "box": [500, 0, 1000, 200]}]
    assert found["points"] == [{"label": "?", "point": [100, 100]}, {"label": "?", "point": [300, 200]}]
    assert grounded(api, '{"size": [1, 2, 3, 4]}', **asked) is None


@pytest.mark.parametrize("calls", [[], [tagged("clock")]], ids=["alone", "before a call"])
def test_boxes_come_on_the_message_of_a_response(scripted_family, calls):
    api = scripted_family("qwen3_vl")
    say(api, '{"bbox_2d": [100, 200, 500, 400]}', *calls)
    picture = user([{"type": "input_image", "image_url": data_url(PHOTO), "detail": "low"}])
    asked = {"model": api.model.name, "input": [picture], "tools": [{"type": "function", **CLOCK["function"]}]}
    *_, last_event = api.sdk.responses.create(**asked, stream=True)
    for response in (api.sdk.responses.create(**asked), last_event.response):
        assert [item.type for item in response.output] == ["message", *["function_call"] * len(calls)]
        assert response.output[0].grounding["boxes"] == [{"label": None, "box": [100, 100, 500, 200]}]
