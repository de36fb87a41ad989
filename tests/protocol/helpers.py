from tests.support.miniatures import END_IDS


def say(api, *steps, end=END_IDS[0]):
    """Script the model's reply. Strings are tokenized; other steps pass as they are."""
    encode = api.model.family.tokenizer.encode
    script = [item for step in steps for item in (encode(step) if isinstance(step, str) else [step])]
    api.model.engine.script = [*script, end]
    return script


def last_prompt(api):
    return api.model.family.tokenizer.decode(api.model.engine.jobs[-1].prompt.token_ids)[0]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}
