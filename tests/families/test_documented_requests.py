"""The requests on the models page work as written."""

import json
import re
from pathlib import Path

import pytest

from tests.support.clips import tone, url_of, video, wav
from tests.support.http import CHAT, serving
from tests.support.pictures import data_url, drawing
from tests.support.running import load

PAGE = (Path(__file__).parents[2] / "docs/models.md").read_text()
EXAMPLES = dict(re.findall(r"^### ([^\n]+)\n.*?```json\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
MODEL_TYPES = {
    "Qwen2, Qwen2.5 and Qwen3": "qwen3",
    "Qwen-1": "qwen",
    "DeepSeek-V2": "deepseek_v2",
    "DeepSeek-VL2": "deepseek_vl_v2",
    "Qwen2-VL": "qwen2_vl",
    "Qwen2.5-VL, Qwen3-VL and Qwen3.5": "qwen3_5",
    "Qwen2-Audio": "qwen2_audio",
    "CogAgent": "chatglm",
}


@pytest.mark.parametrize("heading", sorted({*EXAMPLES, *MODEL_TYPES}))
def test_the_request_is_answered(miniature, heading):
    urls = {"IMAGE": data_url(drawing("red")), "VIDEO": url_of(video(range(20))), "AUDIO": url_of(wav(tone(1)))}
    body = json.loads(re.sub("|".join(urls), lambda match: urls[match[0]], EXAMPLES[heading]))
    with serving(load(miniature(MODEL_TYPES[heading]))) as api:
        response = api.http.post(CHAT, json=body | {"max_tokens": 4})
    assert response.status_code == 200, response.text
