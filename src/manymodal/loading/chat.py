"""Sizes a chat model, and reads its weights into the engine that was chosen for it."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from tqdm import tqdm

from manymodal.backends.choose import choose_kernels
from manymodal.backends.ops import BLOCK_TOKENS, Kernels
from manymodal.backends.plain import bnb
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.engine import Engine
from manymodal.core.errors import LoadError
from manymodal.engines.batched.engine import BatchedEngine
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.engines.reference import ReferenceEngine
from manymodal.families.chat import Family
from manymodal.loading import hardware
from manymodal.loading.engine_choice import FALLS_BACK, choose_engine
from manymodal.loading.footprint import Footprint, gpu_workspace, measure, weight_bytes
from manymodal.loading.placement import place_layers
from manymodal.serving.pipeline import ServedModel
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)

_VLLM_SPARE_BYTES = 64 << 20
# transformers' names for heads, routers, encoders and their projectors.
_NOT_QUANTIZED = r".*\b(lm_head|gate|shared_expert_gate|visual|vision_\w+|audio_tower|connector|\w*projector)\b"


class EngineLoader:
    def __init__(self, family: Family, entry: ModelEntry, settings: Settings, device: torch.device) -> None:
        self.family, self.entry, self.settings, self._device = family, entry, settings, device
        stored = getattr(family.config, "dtype", None)
        if family.checkpoint.has_safetensors and "quantization_config" not in family.checkpoint.config:
            stored = Weights(family.checkpoint).stored_dtype()  # some configs do not say, and some are wrong
        self.dtype = hardware.choose_dtype(entry.dtype, stored, device)
        self._engine = choose_engine(family, entry, device, fits_one_gpu=device.type != "cuda" or self._fits_one_gpu())

    def measure(self) -> Footprint:
        return measure(self.family, self.entry, self.settings, self._device, self.dtype, self._engine.name)

    def load(self, footprint: Footprint) -> ServedModel:
        name = self.entry.served_name
        if lack := self._engine.batched_lacks:
            log.warning(FALLS_BACK, name, lack)
        build = {"batched": self._batched, "reference": self._reference, "vllm": self._vllm}[self._engine.name]
        return ServedModel(name, self.family, build(footprint))

    def _fits_one_gpu(self) -> bool:
        room = hardware.default_budgets(self._device, self.settings.gpu_memory_utilization)[0]
        rest, layers = weight_bytes(self.family, self.dtype, self.entry.quantization)
        return rest + sum(layers) + gpu_workspace(room) < room

    def _gpu_room(self) -> dict[int, int]:
        """A little more than the budget allows, since what is free drifts and layers do not divide evenly."""
        return hardware.gpu_room(self._device, (1 + max(self.settings.gpu_memory_utilization, 0.9)) / 2)

    def _kernels(self, footprint: Footprint) -> Kernels:
        device, layer_devices = self._device, []
        if device.type == "cuda":
            rest, layers = weight_bytes(self.family, self.dtype, self.entry.quantization)
            sizes = [size + footprint.cache // len(layers) for size in layers]
            first, places = place_layers(rest, sizes, self._gpu_room())
            device, layer_devices = torch.device("cuda", first), [torch.device("cuda", place) for place in places]
        return choose_kernels(device, self.dtype, self.entry.kernels, self.entry.quantization, layer_devices)

    def _batched(self, footprint: Footprint) -> Engine:
        family, entry, name = self.family, self.entry, self.entry.served_name
        checkpoint, kernels = family.checkpoint, self._kernels(footprint)
        size = sum((checkpoint.folder / file).stat().st_size for file in checkpoint.weight_files())
        quiet = self.settings.log_format == "json"
        with tqdm(desc=f"Loading {name}", total=size, unit="B", unit_scale=True, disable=quiet) as progress:
            model = family.load_batched(Weights(checkpoint, progress.update), kernels)
            progress.update(size - progress.n)

        blocks = footprint.cache // model.decoder.bytes_per_block
        self._fit_context_to(blocks * BLOCK_TOKENS)
        # On a CPU the products are at full speed by about a hundred rows, and more only make streams wait.
        prefill = (256, 128) if self._device.type == "cpu" else (2048, 1024)
        return BatchedEngine(
            model,
            cache_blocks=blocks,
            limits=StepLimits(entry.max_num_seqs, *prefill, kernels.cheap_rows if entry.speculation else 0),
            context_length=family.context_length,
            stall_timeout=entry.stall_timeout,
        )

    def _fit_context_to(self, capacity: int) -> None:
        family, name = self.family, self.entry.served_name
        if capacity >= family.context_length:
            return
        if self.entry.max_model_len or not capacity:
            raise LoadError(
                f"The KV cache holds {capacity} tokens, less than the context of {family.context_length}. "
                "Raise --kv-cache-memory-bytes or lower --max-model-len."
            )
        log.warning("%s: the context is limited to the %d tokens that its KV cache holds.", name, capacity)
        family.context_length = capacity

    def _reference_options(self, footprint: Footprint) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self._device.type == "cuda":
            room = self._gpu_room()
            roomiest = max(room, key=room.__getitem__)
            if len(room) == 1 or footprint.weights + footprint.cache <= room[roomiest]:
                options["device_map"] = torch.device("cuda", roomiest)
            else:
                options |= {"device_map": "auto", "max_memory": room}
            is_modern = all(torch.cuda.get_device_capability(index) >= (8, 0) for index in room)
            if is_modern and self.dtype != torch.float32 and find_spec("flash_attn"):
                options["attn_implementation"] = "flash_attention_2"
        if self.entry.quantization:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=self.entry.quantization == "bnb-4bit",
                load_in_8bit=self.entry.quantization == "bnb-8bit",
                bnb_4bit_quant_type=bnb.FOUR_BIT_TYPE,
                bnb_4bit_compute_dtype=self.dtype,
                llm_int8_threshold=bnb.OUTLIER_THRESHOLD,
                llm_int8_skip_modules=[_NOT_QUANTIZED],
            )
        return options

    def _reference(self, footprint: Footprint) -> Engine:
        family, options = self.family, self._reference_options(footprint)
        try:
            model = family.load_reference(self._device, self.dtype, **options)
        except (ValueError, ImportError) as error:
            if not options.pop("attn_implementation", None):
                raise
            log.warning("%s runs without FlashAttention: %s", self.entry.served_name, error)
            model = family.load_reference(self._device, self.dtype, **options)
        return ReferenceEngine(
            model,
            family.reference_media_inputs,
            choose_kernels(model.device, self.dtype, "auto" if self._device.type == "cuda" else "plain"),
            context_length=family.context_length,
            stall_timeout=self.entry.stall_timeout,
        )

    def _vllm(self, footprint: Footprint) -> Engine:
        from manymodal.engines.vllm.engine import VllmEngine

        family, entry, device = self.family, self.entry, self._device
        self._fit_context_to(footprint.cache // (family.cached_values_per_token() * self.dtype.itemsize))
        arguments: dict[str, Any] = {
            "model": str(family.checkpoint.folder),
            "dtype": str(self.dtype).removeprefix("torch."),
            "max_model_len": family.context_length,
            "max_num_seqs": entry.max_num_seqs,
            "tensor_parallel_size": entry.tensor_parallel_size,
            "enforce_eager": entry.enforce_eager,
            "logits_processors": ["manymodal.loading.vllm_constraints:Constraints"],
            "skip_tokenizer_init": family.input_kinds == ("text",),
            # For a checkpoint that is quantized already, vLLM finds the fastest kernel by itself.
            "quantization": None if "quantization_config" in family.checkpoint.config else entry.quantization,
        }
        # Given the cache's size, vLLM uses the share only to check that so much is free. It needs a spare block or two.
        cache = footprint.cache // entry.tensor_parallel_size + _VLLM_SPARE_BYTES
        share = hardware.share_of_gpus(footprint.total, entry.tensor_parallel_size) if device.type == "cuda" else 0
        arguments |= {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": min(max(share - 0.05, 0.01), 1)}
        return VllmEngine(arguments, family.vllm_media, device=device, stall_timeout=entry.stall_timeout)
