"""Sizes a chat model, and reads its weights into the engine that was chosen for it."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from manymodal.backends.cache import FEWEST_WINDOWS, CacheLayout
from manymodal.backends.choose import choose_backend, resident_bytes, widened
from manymodal.backends.plain import bnb
from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.engine import Engine
from manymodal.core.errors import LoadError
from manymodal.engines.batched.engine import BatchedEngine
from manymodal.engines.batched.peak import measure_peak
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.engines.reference import ReferenceEngine
from manymodal.families.chat import Family
from manymodal.families.dimensions import estimated_cache_specs
from manymodal.layers.adapters import AdapterTable
from manymodal.layers.model import Model
from manymodal.loading import hardware
from manymodal.loading.draft import DraftLoader
from manymodal.loading.engine_choice import choose_engine
from manymodal.loading.footprint import Footprint, cache_beside, gpu_workspace, measure, weight_bytes
from manymodal.loading.loader import FALLS_BACK, Loader
from manymodal.loading.placement import place_layers
from manymodal.weights.roles import NOT_IN_A_LAYER
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)

_VLLM_SPARE_BYTES = 64 << 20


class ChatLoader(Loader[Family]):
    def __init__(self, family: Family, entry: ModelEntry, settings: Settings, device: torch.device) -> None:
        super().__init__(family, entry, settings, device)
        weights, is_quantized = Weights.of(family.checkpoint), "quantization_config" in family.checkpoint.config
        # Some configs do not state a dtype, and some are wrong.
        stored = getattr(family.config, "dtype", None) if is_quantized else weights.stored_dtype()
        has_codes = entry.quantization == "int4" or (is_quantized and not weights.unreadable)
        if has_codes and device.type == "cpu":  # beside their rounding, bfloat16's is nothing
            stored = torch.bfloat16
        self.dtype = hardware.choose_dtype(entry.dtype, stored, device)
        self._sizes = weight_bytes(weights, self.dtype, None if is_quantized else entry.quantization)
        self._choice = choose_engine(family, entry, device, fits_one_gpu=device.type != "cuda" or self._fits_one_gpu())
        architecture = self._choice.architecture
        if architecture:
            resident = resident_bytes(device, self.dtype, entry.kernels)
            self._sizes = weight_bytes(weights, self.dtype, entry.quantization, resident)
        elif is_quantized and device.type == "cpu" and self._choice.name == "reference":
            self._sizes = weight_bytes(weights, self.dtype, resident=widened)
        specs = architecture.cache_specs() if architecture else estimated_cache_specs(family.text_config)
        cache_dtype = torch.int8 if entry.kv_cache_dtype == "int8" else self.dtype
        self._layout = CacheLayout(specs, cache_dtype, family.longest_bidirectional_span)
        self._draft = None
        if entry.draft_model:
            self._draft = DraftLoader(family, self._layout, entry, settings, device, self.dtype)
            self._sizes = self._sizes._replace(rest=self._sizes.rest + self._draft.size)

    def measure(self) -> Footprint:
        context_length, engine = self.family.context_length, self._choice.name
        return measure(self._sizes, self._layout, context_length, self.entry, self.settings, self.device, engine)

    def load(self, footprint: Footprint) -> Engine:
        if lack := self._choice.batched_lacks:
            log.warning(FALLS_BACK, self.entry.served_name, lack)
        return {"batched": self._batched, "reference": self._reference, "vllm": self._vllm}[self._choice.name](
            footprint
        )

    def _fits_one_gpu(self) -> bool:
        room = hardware.default_budgets(self.device, self.settings.gpu_memory_utilization)[0]
        return self._sizes.total + gpu_workspace(room) < room

    def _gpu_room(self) -> dict[int, int]:
        """A little more than the budget allows, since what is free drifts and layers do not divide evenly."""
        return hardware.gpu_room(self.device, (1 + max(self.settings.gpu_memory_utilization, 0.9)) / 2)

    def _place(self, footprint: Footprint) -> tuple[torch.device, list[torch.device]]:
        """The device for all but the layers, and on GPUs each layer's."""
        if self.device.type != "cuda":
            return self.device, []
        rest, layers = self._sizes
        sizes = [size + footprint.cache // len(layers) for size in layers]
        first, places = place_layers(rest, sizes, self._gpu_room())
        return torch.device("cuda", first), [torch.device("cuda", place) for place in places]

    def _batched(self, footprint: Footprint) -> Engine:
        family, entry, architecture = self.family, self.entry, self._choice.architecture
        assert architecture
        device, layer_devices = self._place(footprint)
        # What cannot fit is refused before the weights are read. On a GPU the cache's size is settled after that.
        self._fit_context_to(footprint.cache_bounds[1] if layer_devices else footprint.cache)
        backend = choose_backend(device, self.dtype, entry.kernels, entry.quantization, layer_devices)
        adapters = AdapterTable(backend)
        with self._weights((*family.unused_tensors, *architecture.unused_tensors)) as weights:
            model = architecture.load(weights, backend)
            adapters.stop_recording()
            # Last, since packing a matrix takes several times its size, and an encoder's are the smallest.
            model.encoder = family.encoder_for(model, weights, backend)
        model.has_int8_cache = entry.kv_cache_dtype == "int8"
        if layer_devices or backend.is_asynchronous:
            model.allocate(1, dict.fromkeys(self._layout.block_bytes, 1))
            backend.self_check(family.vocabulary, model.attention_outside_programs, int8_cache=model.has_int8_cache)
        limits = StepLimits.of(
            backend,
            entry.max_num_seqs,
            drafts=entry.speculation and not self._layout.state_bytes,
            draft_model=bool(self._draft),
            graphs=not entry.enforce_eager,
            bidirectional_span=min(family.longest_bidirectional_span, family.context_length),
        )
        drafter = self._draft.load(device, limits) if self._draft else None
        cache = self._measured_cache(model, limits, footprint, layer_devices) if layer_devices else footprint.cache
        self._fit_context_to(cache)
        return BatchedEngine(
            model,
            blocks=self._layout.divide(cache, family.context_length, entry.max_num_seqs),
            states=self._layout.states_in(cache, family.context_length, entry.max_num_seqs),
            adapters=adapters,
            drafter=drafter,
            limits=limits,
            context_length=family.context_length,
            stall_timeout=entry.stall_timeout,
        )

    def _measured_cache(self, model: Model, limits: StepLimits, planned: Footprint, devices: list[torch.device]) -> int:
        family, name, layers = self.family, self.entry.served_name, [device.index for device in devices]
        hardware.release_memory()
        room, gpus = self._gpu_room(), {model.backend.device.index, *layers}
        peaks = measure_peak(model, limits, family.context_length, family.largest_media(), gpus)
        model.allocate(1, dict.fromkeys(self._layout.block_bytes, 1))  # which lets go of the trial's graphs
        hardware.release_memory()
        if peaks is None:
            log.warning("%s: its largest inputs do not fit on the GPU, so a request with one will fail.", name)
            return planned.cache
        log.info("%s: activations take up to %s.", name, show_size(sum(peaks.values())))
        return cache_beside(peaks, planned, room, layers)

    def _fit_context_to(self, cache_bytes: int) -> None:
        family, name, layout = self.family, self.entry.served_name, self._layout
        capacity = layout.longest_context(cache_bytes, family.context_length)
        if not self.entry.max_model_len:  # a context that nobody asked for gives way to other sequences' states
            wanted = layout.bytes_for_neighbours(sequences := self.entry.max_num_seqs)
            if capacity < family.context_length:  # and, once it is cut anyway, to their windows
                wanted += layout.bytes_for(capacity, min(sequences, FEWEST_WINDOWS)) - layout.bytes_for(capacity)
            kept = min(wanted, (cache_bytes - layout.bytes_for(0)) // 4)
            capacity = layout.longest_context(cache_bytes - max(kept, 0), family.context_length) or capacity
        if capacity == family.context_length:
            return
        if cache_bytes < layout.bytes_for(0):
            raise LoadError(
                f"The cache of {show_size(cache_bytes)} cannot hold one sequence's recurrent states, which take "
                f"{show_size(layout.bytes_for(0))}. Raise --kv-cache-memory-bytes."
            )
        if self.entry.max_model_len or not capacity:
            raise LoadError(
                f"The KV cache holds {capacity} tokens, less than the context of {family.context_length}. "
                "Raise --kv-cache-memory-bytes or lower --max-model-len."
            )
        log.warning("%s: the context is limited to the %d tokens that its KV cache holds.", name, capacity)
        family.context_length = capacity

    def _reference_options(self, footprint: Footprint) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.device.type == "cuda":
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
                llm_int8_skip_modules=[NOT_IN_A_LAYER],
            )
        return options

    def _reference(self, footprint: Footprint) -> Engine:
        family, options = self.family, self._reference_options(footprint)
        try:
            model = family.load_reference(self.device, self.dtype, **options)
        except (ValueError, ImportError) as error:
            if not options.pop("attn_implementation", None):
                raise
            log.warning("%s runs without FlashAttention: %s", self.entry.served_name, error)
            model = family.load_reference(self.device, self.dtype, **options)
        return ReferenceEngine(
            model,
            family.reference_media_inputs,
            choose_backend(model.device, self.dtype, "plain"),
            context_length=family.context_length,
            stall_timeout=self.entry.stall_timeout,
        )

    def _vllm(self, footprint: Footprint) -> Engine:
        from manymodal.engines.vllm.engine import LogitsProcessors, VllmEngine

        family, entry, device = self.family, self.entry, self.device
        self._fit_context_to(footprint.cache)
        arguments: dict[str, Any] = {
            "model": str(family.checkpoint.folder),
            "dtype": str(self.dtype).removeprefix("torch."),
            "max_model_len": family.context_length,
            "max_num_seqs": entry.max_num_seqs,
            "tensor_parallel_size": entry.tensor_parallel_size,
            "enforce_eager": entry.enforce_eager,
            "skip_tokenizer_init": family.input_kinds == ("text",),
            # For a checkpoint that is quantized already, vLLM finds the fastest kernel by itself.
            "quantization": None if "quantization_config" in family.checkpoint.config else entry.quantization,
        }
        # Given the cache's size, vLLM uses the share only to check that so much is free. It needs a spare block or two.
        cache = footprint.cache // entry.tensor_parallel_size + _VLLM_SPARE_BYTES
        share = hardware.share_of_gpus(footprint.total, entry.tensor_parallel_size) if device.type == "cuda" else 0
        arguments |= {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": min(max(share - 0.05, 0.01), 1)}
        processors = LogitsProcessors(
            v1="manymodal.loading.vllm_processor_v1:Processor", v2="manymodal.loading.vllm_processor:Processor"
        )
        return VllmEngine(arguments, family.vllm_media, processors, device=device, stall_timeout=entry.stall_timeout)
