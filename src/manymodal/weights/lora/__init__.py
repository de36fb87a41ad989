"""LoRA adapters, as PEFT saves them."""

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference
MERGE_IT = "Merge it into its base with PEFT's merge_and_unload, and serve the result."
SERVE_IT_ALONE = "Serve it as a model of its own, which merges it into the base."
