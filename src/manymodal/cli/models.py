"""`manymodal models`: a table of what a daemon serves."""

from manymodal.cli.client import Client, Json, KeyRefused
from manymodal.cli.terminal import harmless, note
from manymodal.config.units import show_size

_TITLES = ["MODEL", "TASK", "INPUT", "CONTEXT", "STATE", "ENGINE", "MEMORY"]


def show_state(model: Json) -> str | None:
    if download := model.get("download"):
        return f"downloading {show_size(download['downloaded_bytes'])} of {show_size(download['total_bytes'])}"
    return model.get("state")


def _row(model: Json) -> list[str]:
    weights, cache = model.get("weights_bytes"), model.get("kv_cache_bytes")
    cells = [
        model["id"] + (" (pending)" if model.get("pending") else ""),
        f"adapter of {model['parent']}" if model.get("parent") else model.get("task"),
        ",".join(model.get("input_modalities") or ()),
        model.get("max_model_len"),
        show_state(model),
        model.get("engine"),
        weights and show_size(weights) + (f" + {show_size(cache)} cache" if cache else ""),
    ]
    return [harmless(str(cell or "-")) for cell in cells]


def list_models(client: Client) -> None:
    cards = client.models()
    try:
        states = client.model_states()
    except KeyRefused:
        states = None
    served = {state["id"]: state for state in states or () if not state.get("pending")}
    models = [card | served.get(card["id"], {}) for card in cards]
    models += [state for state in states or () if state.get("pending")]
    rows = [_TITLES, *map(_row, models)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)
    for model in models:
        if model.get("error"):
            note(f"{model['id']}: {model['error']}")
    if states is None:
        note("Engine and memory need the admin key. Give it with --api-key or MANYMODAL_ADMIN_KEY.")
