import re

import pytest
from PIL import Image

from tests.support.clips import url_of, video
from tests.support.http import error_of, user
from tests.support.pictures import data_url, drawing, encoded, image_part
from tests.support.scripting import grounded, last_job, last_prompt, turn

PHOTO = drawing("red", size=(640, 480))


@pytest.fixture
def api(scripted_family):
    return scripted_family("qwen2_vl", max_pixels=401_408)


def lengths(api, *parts, **fields):
    api.chat(messages=[user(list(parts))], **fields)
    return [span.length for span in last_job(api).prompt.media]


def test_each_way_of_giving_a_size(api):
    assert lengths(api, image_part(PHOTO), image_part(PHOTO, detail="high")) == [391, 391]
    assert lengths(api, image_part(PHOTO, detail="low")) == [315]
    assert lengths(api, image_part(PHOTO, max_pixels=784 * 12)) == [12]
    assert lengths(api, {"type": "image", "image": data_url(PHOTO), "max_pixels": 784 * 12}) == [12]
    assert lengths(api, {"type": "image_url", "image_url": data_url(PHOTO)}, max_pixels=784 * 12) == [12]
    tiny = image_part(drawing("red", size=(20, 20)))
    assert lengths(api, tiny) == [4]
    assert lengths(api, tiny, mm_processor_kwargs={"min_pixels": 784 * 25}) == [25]


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"max_pixels": 500_000}, "max_pixels"),
        ({"max_pixels": 10}, "max_pixels"),
        ({"min_pixels": 9000, "max_pixels": 8000}, "min_pixels"),
    ],
)
def test_sizes_that_cannot_be_honoured(api, options, param):
    assert error_of(api.post(messages=[user([image_part(PHOTO, **options)])]))["param"] == param


def test_a_size_past_the_context_is_refused_before_resizing(scripted_family):
    response = scripted_family("qwen2_vl").post(messages=[user([image_part(PHOTO, min_pixels=2**31)])])
    assert error_of(response)["code"] == "context_length_exceeded"


def test_qwens_other_options_are_refused_and_not_ignored(api):
    part = {"type": "video", "video": url_of(video([9])), "video_start": 1}
    assert "video_start" in error_of(api.post(messages=[user([part])]))["message"]


def test_awkward_shapes(api):
    assert lengths(api, image_part(drawing("red", size=(20, 300)))) == [11]
    huge = url_of(encoded(Image.new("L", (8000, 6000)), "JPEG"))
    assert lengths(api, {"type": "image_url", "image_url": huge}) == [26 * 19]
    assert "too thin" in error_of(api.post(messages=[user([image_part(drawing("red", size=(10000, 10)))])]))["message"]


def test_images_stay_in_their_places_across_turns_and_tool_results(api):
    def picture(tokens):
        return image_part(drawing("red", size=(56, 14 * tokens)))

    call = turn("assistant", None, tool_calls=[{"id": "1", "function": {"name": "look", "arguments": "{}"}}])
    api.chat(messages=[user(["A1", picture(4), "B2", picture(6)]), call, turn("tool", ["C3", picture(8)]), user("D4")])
    found = re.findall(r"[A-D]\d|look|(?:<\|image_pad\|>)+", last_prompt(api))
    assert [x.count("image_pad") or x for x in found] == ["A1", 4, "B2", 6, "look", "C3", 8, "D4"]


def test_too_many_parts_are_refused_before_any_is_decoded(api):
    broken = {"type": "image_url", "image_url": "data:,"}
    assert "the limit is 256" in error_of(api.post(messages=[user([broken] * 257)]))["message"]


@pytest.mark.parametrize(("frames", "pairs"), [(1, 1), (3, 2), (4, 2)])
def test_short_videos_repeat_their_last_frame(api, frames, pairs):
    sizes = [(84, 56), (90, 90), (84, 56), (84, 56)]
    listed = [data_url(drawing("red", size=size)) for size in sizes[:frames]]
    assert lengths(api, {"type": "video", "video": listed}) == [6] * pairs
    file = {"type": "video_url", "video_url": {"url": url_of(video([99] * frames))}}
    assert lengths(api, file) == [140] * pairs


def test_a_file_is_sampled_at_two_frames_a_second_or_as_asked(api):
    url = url_of(video(range(50)))
    assert len(lengths(api, {"type": "video_url", "video_url": url})) == 5
    assert len(lengths(api, {"type": "video", "video": url, "fps": 4})) == 10
    assert "only 64 fit" in error_of(api.post(messages=[user([{"type": "video", "video": url, "fps": 99}])]))["message"]


def test_an_hour_of_video_is_sampled_to_the_budget_from_start_to_end(api):
    url = url_of(video([second * 250 // 3600 for second in range(3600)], fps=1))
    tokens = lengths(api, {"type": "video_url", "video_url": url})
    assert len(tokens) == 32
    assert sum(tokens) == 32 * 140  # half the context at 128 tokens a pair, rounded up to whole rows and columns
    levels = [float(frame.float().mean()) for span in last_job(api).prompt.media for frame in span.payload.pixels]
    assert levels == pytest.approx([index * 249 / 63 for index in range(64)], abs=4)


def test_positions_after_a_long_video_follow_its_longest_axis(api):
    lengths(api, {"type": "video", "video": [data_url(drawing("red", size=(56, 56)))] * 10})
    prompt = last_job(api).prompt
    start, end = prompt.media[0].start, prompt.media[-1].end
    assert prompt.positions[end - 1 : end + 1] == [(start + 4, start + 1, start + 1), (start + 5,) * 3]


def test_a_clients_temperature_is_not_cancelled_by_the_checkpoints_top_k(api):
    def filters(**fields):
        api.chat(**fields)
        return last_job(api).sampling.top_k, last_job(api).sampling.top_p

    assert [filters(), filters(temperature=1), filters(temperature=1, top_k=5)] == [(1, 0.001), (0, 1), (5, 1)]


def test_boxes_come_back_in_pixels_of_the_last_picture(api):
    reply = (
        "<|object_ref_start|>the cat<|object_ref_end|><|box_start|>(100,250),(500,1000)<|box_end|> and "
        "<|quad_start|>(0,0),(500,0),(500,500),(0,250)<|quad_end|><|box_start|>(1,2),(3"
    )
    found = grounded(api, reply, messages=[user([image_part(drawing("red", size=(56, 56))), image_part(PHOTO)])])
    assert found["boxes"] == [
        {"label": "the cat", "box": [64, 120, 320, 480]},
        {"label": None, "box": [0, 0, 320, 240], "polygon": [[0, 0], [320, 0], [320, 240], [0, 120]]},
    ]
