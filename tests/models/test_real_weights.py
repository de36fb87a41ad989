"""Real checkpoints from the hub, against transformers and through the openai SDK."""

from dataclasses import replace

import pytest
import torch

from manymodal.backends.cache import BLOCK_TOKENS, blocks_for
from manymodal.core.sampling import Sampling
from tests.support.http import error_of, serving, user
from tests.support.oracle import Oracle, assert_matches, our_chat, remembered
from tests.support.outside import SMOL_TEXT, SMOL_VISION, downloaded
from tests.support.pictures import drawing, image_part
from tests.support.running import alone, greedy, load, together

NEW_TOKENS = 48
STORY = "A lighthouse keeper found a letter in a bottle, and rowed to the mainland to deliver it. "
QUESTIONS = {
    SMOL_TEXT: [
        ["Explain how a rainbow forms."],
        ["Write a Python function that reverses a list."],
        [STORY * 16 + "Continue the story."],
        [STORY * 3 + "Who is it about? 请用中文回答。"],
    ],
    # Strips make five tiles, where a photo's thirteen would be slow in transformers.
    SMOL_VISION: [
        [drawing("red", size=(800, 190)), "Describe this picture in detail."],
        ["Tell a story about this. ", drawing("blue", "square", (190, 800))],
        ["Explain how a rainbow forms."],
    ],
}
BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4  # both models, in float32


slow = pytest.mark.slow


@pytest.fixture(scope="module", params=QUESTIONS)
def case(request):
    """The folder, its questions, and transformers' float32 answers."""
    folder, questions, vision = downloaded(request.param), QUESTIONS[request.param], request.param == SMOL_VISION

    def ask():
        oracle = Oracle(folder, vision=vision)
        return [oracle.generate(parts, NEW_TOKENS) for parts in questions]

    return folder, questions, remembered(request.config, ask, folder, questions, NEW_TOKENS), vision


def jobs_for(model, questions):
    return [greedy(model, our_chat(parts), NEW_TOKENS) for parts in questions]


def test_a_short_answer_matches_transformers():
    model, question = load(folder := downloaded(SMOL_TEXT), dtype="float32"), QUESTIONS[SMOL_TEXT][0]
    job = greedy(model, our_chat(question), 8)
    assert_matches(job, alone(model, job), Oracle(folder).generate(question, 8))


@slow
def test_float32_matches_transformers_alone_and_on_a_cache_hit(case):
    folder, questions, answers, _ = case
    model = load(folder, dtype="float32", engine="batched")
    for job, expected in zip(jobs_for(model, questions), answers, strict=True):
        assert_matches(job, alone(model, job), expected)
        assert_matches(job, again := alone(model, job), expected)
        assert again[0].cached_tokens == (len(job[0].token_ids) - 1) // 16 * 16


@slow
@pytest.mark.parametrize("preempted", [False, True])
def test_float32_matches_transformers_in_a_crowd(case, preempted):
    folder, questions, answers, _ = case
    # The longest is asked twice, first of all. The twins share a prompt and so both start, but only one reply fits.
    longest = max(range(len(answers)), key=lambda index: len(answers[index][0]))
    questions, answers = [questions[longest]] * 2 + questions, [answers[longest]] * 2 + answers
    tight = blocks_for(len(answers[0][0]) + NEW_TOKENS) * BLOCK_TOKENS * BYTES_PER_TOKEN
    model = load(folder, dtype="float32", engine="batched", kv_cache_memory_bytes=tight if preempted else None)
    jobs = jobs_for(model, questions)
    for job, outputs, expected in zip(jobs, together(model, jobs), answers, strict=True):
        assert_matches(job, outputs, expected)
    assert (model.engine.scheduler.preemptions > 0) == preempted


@slow
def test_bfloat16_is_about_as_close_to_float32_as_transformers_is(case):
    folder, questions, answers, vision = case
    model, oracle = (
        load(folder, dtype="bfloat16", engine="batched"),
        Oracle(folder, vision=vision, dtype=torch.bfloat16),
    )
    ours, theirs = [], []
    for parts, (prompt, _), (_, tokens, exact) in zip(questions, jobs_for(model, questions), answers, strict=True):
        forced = replace(prompt, token_ids=[*prompt.token_ids, *tokens])
        (output,) = alone(model, (forced, Sampling(max_tokens=0, logprobs=0, score_prompt=True)))
        ours.append(
            torch.tensor([score.logprob for score in output.prompt_scores[-len(tokens) :]]) - torch.tensor(exact)
        )
        theirs.append(oracle.score(parts, tokens) - torch.tensor(exact))
    our_error, their_error = (float(torch.cat(errors).abs().mean()) for errors in (ours, theirs))
    print(f"mean logprob error: {our_error:.4f}, against {their_error:.4f} for transformers")
    assert our_error <= 1.25 * their_error


def streamed(api, content, max_tokens=40):
    chunks = api.sdk.chat.completions.create(
        model=api.model.name, messages=[user(content)], temperature=0, max_tokens=max_tokens, stream=True
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks).lower()


def test_smollm_answers_a_question():
    with serving(load(downloaded(SMOL_TEXT))) as api:
        assert "paris" in streamed(api, "What is the capital of France?")


def test_smolvlm_names_the_colour_in_one_tile():
    with serving(load(downloaded(SMOL_VISION))) as api:
        question = {"type": "text", "text": "What colour is the circle?"}
        assert "red" in streamed(api, [image_part(drawing("red"), detail="low"), question], 12)


@slow
def test_smolvlm_names_the_colour_and_shape():
    with serving(load(downloaded(SMOL_VISION))) as api:
        for colour, shape in [("red", "circle"), ("blue", "square")]:
            question = {"type": "text", "text": "Describe this picture."}
            answer = streamed(api, [image_part(drawing(colour, shape)), question])
            assert colour in answer and shape in answer, answer


@pytest.mark.parametrize("engine", ["batched", pytest.param("reference", marks=slow)])
def test_distilgpt2_continues_a_text_as_transformers_does(engine):
    folder, prompt = downloaded("distilbert/distilgpt2"), "The old harbour was"
    oracle = Oracle(folder)
    ids, tokens, _ = oracle.continued(oracle.processor.encode(prompt), 16)
    expected = oracle.processor.decode([*ids, *tokens])
    with serving(load(folder, engine="auto" if engine == "batched" else engine)) as api:
        reply = api.sdk.completions.create(model="tiny", prompt=prompt, temperature=0, echo=True)
        assert (api.model.engine.name, reply.choices[0].text) == (engine, expected)
        assert "/v1/completions" in error_of(api.post())["message"]
