"""The tensors of TensorRT-LLM's three Triton models, without any batch dimension."""

from typing import Literal

Layout = Literal["ensemble", "ids", "llmapi"]
Declared = dict[str, tuple[str, list[int]]]


def _scalars(kind: str, names: str) -> Declared:
    return {name: (kind, [1]) for name in names.split()}


SHARED_INPUTS = {
    **_scalars("INT32", "end_id pad_id min_tokens min_length beam_width num_return_sequences"),
    **_scalars("FP32", "temperature repetition_penalty presence_penalty frequency_penalty"),
    **_scalars("UINT64", "seed random_seed"),
    **_scalars("BOOL", "exclude_input_in_output return_log_probs return_context_logits return_generation_logits"),
}
_SHARED_OUTPUTS: Declared = {
    "cum_log_probs": ("FP32", [-1]),
    "output_log_probs": ("FP32", [-1, -1]),
    **_scalars("INT32", "batch_index sequence_index"),
}
INPUTS: dict[Layout, Declared] = {
    "ensemble": {
        "text_input": ("STRING", [1]),
        **dict.fromkeys(("stop_words", "bad_words"), ("STRING", [-1])),
        **_scalars("INT32", "max_tokens top_k"),
        **_scalars("FP32", "top_p length_penalty"),
        "stream": ("BOOL", [1]),
        **SHARED_INPUTS,
    },
    "ids": {
        "input_ids": ("INT32", [-1]),
        **dict.fromkeys(("stop_words_list", "bad_words_list"), ("INT32", [2, -1])),
        **_scalars("INT32", "input_lengths request_output_len runtime_top_k"),
        **_scalars("FP32", "runtime_top_p len_penalty"),
        **_scalars("BOOL", "streaming stop"),
        **SHARED_INPUTS,
    },
    "llmapi": {
        "text_input": ("STRING", [-1]),
        "sampling_param_stop": ("STRING", [-1]),
        "sampling_param_seed": ("UINT64", [1]),
        **_scalars("INT32", "sampling_param_max_tokens sampling_param_top_k sampling_param_best_of"),
        **_scalars("FP32", "sampling_param_temperature sampling_param_top_p"),
        **_scalars("FP32", "sampling_param_frequency_penalty sampling_param_presence_penalty"),
        **_scalars("BOOL", "sampling_param_exclude_input_from_output sampling_param_return_perf_metrics"),
        **_scalars("BOOL", "streaming stop return_finish_reason return_stop_reason return_cumulative_logprob"),
    },
}
OUTPUTS: dict[Layout, Declared] = {
    "ensemble": {"text_output": ("STRING", [-1]), **_SHARED_OUTPUTS},
    "ids": {"output_ids": ("INT32", [-1, -1]), "sequence_length": ("INT32", [-1]), **_SHARED_OUTPUTS},
    "llmapi": {
        **dict.fromkeys(("text_output", "finish_reason", "stop_reason"), ("STRING", [-1])),
        "cumulative_logprob": ("FP32", [-1]),
    },
}
THIN_MODELS: dict[str, dict[str, Layout]] = {  # by the value of --tensorrt-llm: each model's name and layout
    "batched": {"ensemble": "ensemble", "tensorrt_llm": "ids"},
    "llmapi": {"tensorrt_llm": "llmapi"},
}
