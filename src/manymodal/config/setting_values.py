"""The values of the settings that have a fixed few. They are apart so that --help need not import pydantic."""

from typing import Literal

EngineName = Literal["auto", "batched", "reference", "vllm"]
ModelImpl = Literal["auto", "transformers"]
Quantization = Literal["int8", "int4", "bnb-4bit", "bnb-8bit", "awq", "gptq", "fp8"]
HubName = Literal["huggingface", "modelscope"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
KvCacheDtype = Literal["auto", "int8"]
LogFormat = Literal["text", "json"]

KEYS_OF_JSON = ("hf_overrides", "chat_template_kwargs")  # of an entry. No setting gives a type to the values in these
