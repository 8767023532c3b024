"""vLLM's arguments that need nothing from Tenon, so that its scripts run as they are."""

from collections.abc import Mapping

from tenon._arguments import refuse_unsupported

# They tune what Tenon does not have, and change no answer.
_HARMLESS = {"disable_custom_all_reduce", "disable_log_stats", "max_seq_len_to_capture", "swap_space"}

# The values that ask for what Tenon does anyway.
_ACCEPTED_VALUES: dict[str, tuple[object, ...]] = {
    "cpu_offload_gb": (0,),
    "enable_chunked_prefill": (True,),
    "enable_lora": (False,),
    "generation_config": ("auto",),
    "kv_cache_dtype": ("auto",),
    "max_logprobs": (20,),
    "pipeline_parallel_size": (1,),
    "quantization": (),
    "runner": ("auto", "generate"),
    "speculative_config": (),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto",),
}


def check_vllm_arguments(arguments: Mapping[str, object]) -> None:
    refuse_unsupported("LLM", arguments.keys() - _HARMLESS - _ACCEPTED_VALUES.keys())
    for name, accepted in _ACCEPTED_VALUES.items():
        if (value := arguments.get(name)) is not None and value not in accepted:
            raise ValueError(f"{name}={value!r} is not supported; Tenon takes only {(*accepted, None)[0]!r}")
