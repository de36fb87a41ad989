import librosa
import numpy as np
import pytest

from manymodal.core.errors import InvalidRequest
from manymodal.media import audio
from manymodal.media.audio import decode_audio
from manymodal.media.time_limit import TimeLimit
from tests.support.clips import compressed, tone, video, wav


def assert_is_the_tone(data, loudness=0.5, slack=0.0):
    samples = decode_audio(data, "here", 16000)
    assert len(samples) / 16000 == pytest.approx(2, abs=slack + 1e-4)
    assert np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples) == pytest.approx(440, abs=1)
    assert samples[8000:24000].std() == pytest.approx(loudness / 2**0.5, rel=0.06)


@pytest.mark.parametrize(
    ("format", "codec"), [("mp3", "mp3"), ("flac", "flac"), ("ogg", "libopus"), ("mp4", "aac"), ("webm", "libopus")]
)
def test_each_format_decodes(format, codec):
    assert_is_the_tone(compressed(tone(2, rate=48000), 48000, format, codec), slack=0.05)  # encoders pad


@pytest.mark.parametrize(
    ("rate", "subtype"), [(8000, "PCM_16"), (44100, "PCM_24"), (16000, "FLOAT"), (22050, "PCM_U8")]
)
def test_any_rate_and_depth_keeps_its_length_and_pitch(rate, subtype):
    assert_is_the_tone(wav(tone(2, rate=rate), rate, subtype))


@pytest.mark.parametrize("held_whole", [True, False])
def test_short_and_long_clips_are_resampled_as_librosa_does_it(monkeypatch, held_whole):
    monkeypatch.setattr(audio, "_WHOLE_SAMPLES", audio._WHOLE_SAMPLES * held_whole)
    noise = np.random.default_rng(0).normal(0, 0.1, 100_001).astype(np.float32)
    expected = librosa.resample(noise, orig_sr=44100, target_sr=16000)
    np.testing.assert_allclose(decode_audio(wav(noise, 44100, "FLOAT"), "here", 16000), expected, atol=1e-6)


@pytest.mark.parametrize("channels", [2, 6, 8, 12])
def test_channels_are_averaged(channels):
    samples = np.zeros((88200, channels), np.float32)
    samples[:, -1] = tone(2, rate=44100)
    assert_is_the_tone(wav(samples, 44100), loudness=0.5 / channels)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"", "not a whole audio file"),
        (lambda: b"<html></html>", "not a whole audio file"),
        (lambda: wav(tone(0)), "empty"),
        (lambda: video([9]), "no audio stream"),
        (lambda: wav(tone(1), rate=1), "sample rate"),
        (lambda: wav(np.zeros(8000 * 7200, np.int16), 8000, format="FLAC"), "longer than 900 s"),
        (lambda: wav(tone(1) * np.nan, subtype="FLOAT"), "not numbers"),
    ],
)
def test_what_is_no_usable_clip_is_refused(make, reason):
    with pytest.raises(InvalidRequest, match=f"^here: .*{reason}"):
        decode_audio(make(), "here", 16000)


@pytest.mark.parametrize(
    ("format", "codec"), [("wav", "pcm_s16le"), ("mp3", "mp3"), ("flac", "flac"), ("mp4", "aac"), ("webm", "libopus")]
)
def test_a_cut_off_file_is_refused(format, codec):
    data = compressed(tone(5, rate=48000), 48000, format, codec)
    with pytest.raises(InvalidRequest, match=r"cut short|not a whole"):
        decode_audio(data[: len(data) * 6 // 10], "here", 16000)


def test_a_streamed_wav_and_joined_mp3s_are_whole():
    data = wav(tone(2))
    assert_is_the_tone(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    half = compressed(tone(1, rate=48000), 48000, "mp3", "mp3")
    assert len(decode_audio(half + half + bytes(500), "here", 16000)) / 16000 == pytest.approx(2, abs=0.1)


def test_decoding_stops_when_the_request_has_been_given_up():
    with (limit := TimeLimit()).applied():
        decode_audio(wav(tone(1)), "here", 16000)
        limit.cancelled = True
        with pytest.raises(InvalidRequest, match="120 s"):
            decode_audio(wav(tone(1)), "here", 16000)


def test_a_playlist_cannot_name_other_files(tmp_path, monkeypatch):
    (clip := tmp_path / "clip.wav").write_bytes(wav(tone(1)))
    monkeypatch.chdir(tmp_path)
    messages = set()
    for name in (clip.name, "absent.wav"):
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path / name}\n#EXT-X-ENDLIST\n"
        for playlist in (hls, f"ffconcat version 1.0\nfile {name}\n"):
            with pytest.raises(InvalidRequest) as raised:
                decode_audio(playlist.encode(), "here", 16000)
            messages.add(raised.value.message)
    assert len(messages) == 1
