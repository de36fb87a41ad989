"""Driving a server whose engine is a ScriptedEngine."""


def say(api, *steps):
    """Script the model's reply, which ends with its end token. Strings are tokenized; other steps pass as they are."""
    tokenizer = api.model.family.tokenizer
    script = [item for step in steps for item in (tokenizer.encode(step) if isinstance(step, str) else [step])]
    api.model.engine.script = [*script, tokenizer.pretrained.eos_token_id]
    return script


def last_job(api):
    return api.model.engine.jobs[-1]


def last_prompt(api):
    return api.model.family.tokenizer.decode(last_job(api).prompt.token_ids)[0]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def grounded(api, reply, **fields):
    """The `grounding` that comes with a scripted reply, which must be the same streamed, and leave the text alone."""
    say(api, reply)
    fields = {"max_tokens": 999, **fields}
    message = api.chat(**fields)["choices"][0]["message"]
    assert message["content"] == reply
    assert api.stream(**fields)[-1]["choices"][0]["delta"].get("grounding") == message.get("grounding")
    return message.get("grounding")
