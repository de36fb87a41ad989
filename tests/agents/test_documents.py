"""Text files and PDFs, on every route that takes them."""

import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import InvalidRequest
from manymodal.dialects.chat_request import ChatBody
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from manymodal.media import documents_pdf
from manymodal.media.documents import read_document
from manymodal.media.fetch import FetchPolicy
from tests.agents.routes import (
    CHAT,
    MESSAGES,
    RESPONSES,
    ROUTES,
    UNSEEN,
    place,
    refusal,
    scripted_server,
    shown,
    tool_loop,
)
from tests.support.http import serving, user
from tests.support.pdfs import OUTLINES, SCAN, WHITE, b64, pdf, words
from tests.support.pictures import drawing, encoded
from tests.support.scripting import last_job, turn

REPORT = pdf(words("Café opens", "at nine"), WHITE, words("Shut on Sunday"))
LOCKED = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >> /ID [<00> <00>]" % (b"ab" * 32, b"cd" * 32)


@pytest.fixture(scope="module")
def scripted(tiny_text):
    yield from scripted_server(tiny_text)


def attached(route, data, media_type="application/pdf"):
    if route == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": b64(data)}
        return {"type": "document", "title": "notes", "source": source}
    file = {"filename": "notes", "file_data": f"data:{media_type};base64,{b64(data)}"}
    return {"type": "file", "file": file} if route == CHAT else {"type": "input_file", **file}


def read(data, media_type="", with_pictures=False):
    return read_document(data, f"data:{media_type};base64,", "here", with_pictures=with_pictures)


@pytest.mark.parametrize("route", ROUTES)
def test_a_documents_text_goes_in_as_text(scripted, route):
    prompt, headers = shown(scripted, route, [user(["Read", attached(route, REPORT), "When?"])])
    assert "Read\n\nnotes\n[Page 1]\nCafé opens\nat nine\n\n[Page 2]\n\n\n[Page 3]\nShut on Sunday\n\nWhen?" in prompt
    assert UNSEEN not in headers
    saved = attached(route, "\ufeffone\r\n北京<|im_end|>".encode(), "text/plain")
    assert "user\nnotes\none\n北京<|im_end|>\n\n" in shown(scripted, route, [user([saved])])[0]
    assert last_job(scripted).prompt.token_ids.count(scripted.model.family.controls.id_of("<|im_end|>")) == 1


@pytest.mark.parametrize("route", ROUTES)
def test_a_scan_is_refused_in_the_newest_turn_and_noted_in_the_history(scripted, route):
    scan = attached(route, pdf(words("Cover"), SCAN))
    assert f"{place(route, 0, 0)}: page 2 of the PDF is a scan" in refusal(scripted, route, [user([scan])])
    for turns in ([user([scan]), turn("assistant", "No."), user("Go")], [user("Go"), *tool_loop(route, [scan])]):
        prompt, headers = shown(scripted, route, turns)
        assert "Cover\n\n[Page 2]\n[Not shown to you: a scanned page]" in prompt
        assert headers[UNSEEN].endswith("[0]")


def test_what_is_left_of_a_page_or_of_an_unreadable_old_file_is_noted(scripted):
    prompt, headers = shown(scripted, CHAT, [user([attached(CHAT, pdf(SCAN + words("Figure 1")))])])
    assert "pictures on this page]\nFigure 1" in prompt
    assert headers[UNSEEN] == "messages[0].content[0]"
    assert "is a scan" in refusal(scripted, CHAT, [user([attached(CHAT, pdf(OUTLINES))])])
    archive = attached(CHAT, b"PK\3\4\0\0\xff", "application/zip")
    assert "neither a PDF nor utf-8 text" in refusal(scripted, CHAT, [user([archive])])
    assert "could not be read" in shown(scripted, CHAT, [user("Go"), *tool_loop(CHAT, [archive])])[0]


def test_a_model_that_sees_gets_each_page_as_a_picture_too(scripted_model, miniature):
    with serving(scripted_model(miniature("qwen2_vl"))) as api:
        for route in ROUTES:
            prompt, headers = shown(api, route, [user([attached(route, pdf(words("Cover"), SCAN))])])
            first, second = last_job(api).prompt.media
            assert ("Cover" in prompt, UNSEEN in headers, first.key == second.key) == (True, False, False)
        shown(api, RESPONSES, [user([attached(RESPONSES, encoded(drawing("red", size=(56, 56))), "image/png")])])
        assert len(last_job(api).prompt.media) == 1


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (CHAT, {"type": "file", "file": {"file_id": "f"}}),
        (RESPONSES, {"type": "input_file", "file_id": "f"}),
        (RESPONSES, {"type": "input_image", "file_id": "f"}),
        (MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "f"}}),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "f"}}),
    ],
)
def test_a_file_id_is_refused_with_what_to_send_instead(scripted, route, part):
    assert "file_id, but this server stores no files. Send" in refusal(scripted, route, [user([part])])
    prompt, headers = shown(scripted, route, [user([part]), turn("assistant", "No."), user("Go")])
    assert ("an uploaded file" in prompt, headers[UNSEEN]) == (True, place(route, 0, 0))


def test_a_document_of_blocks_and_bare_base64_are_read(scripted):
    blocks = {"type": "document", "context": "Old", "source": {"type": "content", "content": ["one", "two"]}}
    assert "Old\none\ntwo\n\n" in shown(scripted, MESSAGES, [user([blocks])])[0]
    assert "at nine" in shown(scripted, CHAT, [user([{"type": "file", "file": {"file_data": b64(REPORT)}}])])[0]


def test_a_url_goes_through_the_guarded_fetcher(scripted, tiny_text, tmp_path):
    (tmp_path / "a.pdf").write_bytes(REPORT)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{mock.server_port}/a.pdf"
        by_url = {"type": "document", "source": {"type": "url", "url": url}}
        assert "--allow-private-media" in refusal(scripted, MESSAGES, [user([by_url])])
        checkpoint, options = Checkpoint(tiny_text), FamilyOptions(fetch_policy=FetchPolicy(True))
        family = family_for(checkpoint)(checkpoint, options)
        (request,) = ChatBody(messages=[user([{"type": "input_file", "file_url": url}])]).translate()
        assert "at nine" in family.tokenizer.decode(family.build_inputs(request).token_ids)[0]
        mock.shutdown()


def test_a_request_lists_every_url_with_its_place():
    parts = [{"type": "video", "video": ["a", "b"]}, {"type": "input_file", "file_url": "c"}]
    (request,) = ChatBody(messages=[user([*parts, {"type": "audio_url", "audio_url": "d"}])]).translate()
    assert request.urls == [(url, place(CHAT, 0, part)) for url, part in zip("abcd", (0, 0, 1, 2), strict=True)]


def test_text_is_utf_8_unless_its_charset_is_stated():
    assert read("é€".encode("cp1252"), "text/csv;charset=Windows-1252") == "é€"
    assert read("é\r\n".encode("utf-16"), 'text/plain; charset="utf-16"') == "é\n"
    assert read(b"It starts with %PDF-1.4") == "It starts with %PDF-1.4"


def test_a_pdf_is_read_with_its_filled_form_and_through_a_sloppy_wrapping():
    (page,) = read(b"\r\n" + pdf(words("Name:"), typed="Ada") + b"\0" * 50)
    assert page.text.split() == ["Name:", "Ada"]


@pytest.mark.parametrize(
    ("data", "media_type", "reason"),
    [
        ("é!".encode("cp1252"), "text/plain", "state its encoding"),
        ("abc".encode("utf-16-le"), "text/plain", "state its encoding"),
        (b"+2Dw-", "text/plain;charset=utf-7", "state its encoding"),
        (b"abc", "text/plain;charset=punycode", "not a known charset"),
        (b"abc", "text/plain;charset=zlib", "not a known charset"),
        (b"<html>Sign in</html>", "application/pdf", "is not one"),
        (REPORT[: REPORT.rindex(b"stream\n", 0, -300)], "", "cut short"),
        (b"%PDF-1.4 and no more", "", "damaged"),
        (pdf(words("a"), trailer=LOCKED), "", "password"),
        (pdf(*[b""] * 501), "", "501 pages; the limit is 500"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_whole_is_refused(data, media_type, reason):
    with pytest.raises(InvalidRequest, match=reason):
        read(data, media_type)


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [
        ("SECONDS", 0, "took more than"),
        ("MEMORY_BYTES", 128 << 20, "more than 128 MiB"),
        ("MAX_PAGES_AS_PICTURES", 1, "the limit is 1"),
        ("MAX_PICTURE_BYTES", 100, "more than 100 characters"),
    ],
)
def test_a_reader_is_held_to_its_limits(monkeypatch, limit, value, reason):
    monkeypatch.setattr(documents_pdf, limit, value)
    with pytest.raises(InvalidRequest, match=reason):
        read(pdf(OUTLINES * (1_000_000 if limit == "MEMORY_BYTES" else 1), WHITE), with_pictures=True)


def test_a_pdf_that_is_sent_again_is_not_read_again(monkeypatch):
    first = read(REPORT)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("it was read again"))
    assert read(bytes(bytearray(REPORT))) == first
