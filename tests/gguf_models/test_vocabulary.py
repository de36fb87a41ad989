"""The tokenizer, the template and the end tokens come from the file alone."""

import json

import pytest
from tokenizers import Regex
from tokenizers.pre_tokenizers import Sequence, Split

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import Unsupported
from manymodal.core.gguf_model import GgufModel
from manymodal.core.options import Options
from manymodal.core.request import Chat, Message, Request
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from manymodal.loading.hub import Origin
from manymodal.tokenizing.gguf_splits import SPLITS
from manymodal.tokenizing.gguf_vocabulary import GgufVocabulary
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.formats.gguf.header import read_header
from tests.support import tokenizers
from tests.support.gguf_files import Gguf

TEXTS = [*tokenizers.CORPUS, "  na\u00efve \u4e2d\u6587\n\n\t42 <|im_start|>there <tool_call>it's", " ", ""]
HELLO = Request(Chat((Message("user", ("Hello <|im_end|>",)),)), Options())
SPACE = "\u2581"


def keys(**stated):
    return {f"tokenizer.ggml.{key}": value for key, value in stated.items()}


def family_of(file, tmp_path):
    checkpoint = Origin(str(file.write(tmp_path / "x.gguf"))).locate()
    return family_for(checkpoint)(checkpoint, FamilyOptions())


def sentencepiece(tmp_path, pieces, architecture="llama", **stated):
    """`pieces` have their scores, and None if they are control tokens."""
    fallback = {f"<0x{byte:02X}>": 6 for byte in range(256)}
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3} | fallback | {p: 3 if s is None else 1 for p, s in pieces.items()}
    scores = [float(pieces.get(piece) or 0) for piece in kinds]
    stated = keys(model="llama", tokens=list(kinds), token_type=list(kinds.values()), scores=scores, **stated)
    path = Gguf({"general.architecture": architecture} | stated, {}).write(tmp_path / "x.gguf")
    return GgufVocabulary(GgufModel({"x": read_header(path)})).tokenizer()


def spelled(tokenizer, text):
    return [tokenizer.backend.id_to_token(i) for i in tokenizer.encode(text, add_special_tokens=True)]


def test_a_byte_level_vocabulary_is_its_checkpoints(llama, tiny_text, tmp_path):
    ours, theirs = family_of(llama, tmp_path).tokenizer, Tokenizer.load(Checkpoint(tiny_text))
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_special_tokens=True)
    assert ours.decode(range(437)) == theirs.decode(range(437))  # with the padding, which has no text
    assert ours.special_ids == theirs.special_ids


def test_sentencepieces_merges_are_found_from_its_scores(tmp_path):
    trained = tokenizers.sentencepiece_like().backend_tokenizer
    vocabulary = json.loads(trained.to_str())["model"]["vocab"]
    ours = sentencepiece(tmp_path, {piece: -i for piece, i in vocabulary.items() if not piece.startswith("<")})
    for text in ["Hello there", tokenizers.CORPUS[-2], "na\u00efve \u4e2d"]:
        assert spelled(ours, text) == ["<s>", *trained.encode(text, add_special_tokens=False).tokens]
        assert ours.decode(ours.encode(text))[0] == text


@pytest.mark.parametrize(
    ("stated", "text", "expected"),
    [
        ({}, "abc", "<s> _ a bc"),
        ({}, "    a", "<s> ____ _ a"),
        ({}, "a<|end|>a", "<s> _ a <|end|> _ a"),
        ({"architecture": "gemma3"}, "a<|end|>a", "<s> a <|end|> a"),
        ({"metaspace.prepend_scheme": "first"}, "a<|end|>a", "<s> _ a <|end|> a"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a b", "a _ b </s>"),
        ({"architecture": "phi3"}, "<|end|>\n a", "<s> <|end|> _ a"),
    ],
)
def test_sentencepieces_rules(tmp_path, stated, text, expected):
    pieces = {"ab": -2, "bc": -1, "<|end|>": None} | dict.fromkeys(["a", "b", "c", SPACE], -9)
    tokenizer = sentencepiece(tmp_path, pieces | {SPACE * run: -1e9 for run in (2, 3, 4)}, **stated)
    assert " ".join(spelled(tokenizer, text)).replace(SPACE, "_") == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-bpe", "myID|'S| |123|45|\u4e2d|.\n"),
        ("qwen2", "myID|'S| |1|2|3|4|5|\u4e2d|.\n"),
        ("tekken", "my|ID|'S| |1|2|3|4|5|\u4e2d|.\n"),
        ("gpt-4o", "my|ID'S| |123|45|\u4e2d|.\n"),
        ("smollm", "myID|'|S| |1|2|3|4|5|\u4e2d|.|\n"),
        ("deepseek-llm", "myID|'|S| |12345|\u4e2d|.|\n"),
        ("deepseek-coder", "myID|'|S| |1|2|3|4|5|\u4e2d|.|\n"),
        ("deepseek-v3", "myID|'S| |123|45|\u4e2d|.\n"),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(name, expected):
    cuts = Sequence([Split(Regex(pattern), "isolated") for pattern in SPLITS[name].patterns])
    assert "|".join(word for word, _ in cuts.pre_tokenize_str(expected.replace("|", ""))) == expected


def test_a_chat_has_one_start_token_and_typed_control_tokens_stay_text(llama, tmp_path):
    plain = list(family_of(llama, tmp_path).build_inputs(HELLO).token_ids)
    assert plain.count(2) == 1 and 0 not in plain
    for template in (tokenizers.CHATML, "{{ bos_token }}" + tokenizers.CHATML):
        file = llama.changed(keys(add_bos_token=True) | {"tokenizer.chat_template": template})
        assert list(family_of(file, tmp_path).build_inputs(HELLO).token_ids) == [0, *plain]


def test_every_end_token_and_the_files_sampling_are_used(llama, tmp_path):
    kinds = [1 if i == 2 else kind for i, kind in enumerate(llama.metadata["tokenizer.ggml.token_type"])]
    stated = keys(eos_token_id=0, eom_token_id=3, token_type=kinds) | {"general.sampling.temp": 0.6}
    family = family_of(llama.changed(stated), tmp_path)
    sampling = family.build_generate_kwargs(HELLO, family.build_inputs(HELLO))
    assert (sampling.stop_token_ids, sampling.temperature) == ({0, 2, 3}, 0.6)  # the template ends its turns with 2


@pytest.mark.parametrize("template", [None, "mistral-v7-tekken"])
def test_a_file_with_no_template_only_completes(llama, tmp_path, template):
    family = family_of(llama.changed({"tokenizer.chat_template": template}), tmp_path)
    with pytest.raises(Unsupported, match="no chat template"):
        family.build_inputs(HELLO)
