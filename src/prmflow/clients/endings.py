"""Why a reply ended. Servers with OpenAI's API do not all use OpenAI's words for it."""

ABORTED = "abort"
ENDINGS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length", "repetition"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal"), "content_filter"),
    **dict.fromkeys(("error", "cancelled", "insufficient_system_resource"), ABORTED),
}


def usual_ending(finish_reason: object) -> object:
    """OpenAI's word for it, or vLLM's for a reply that the server gave up. None if the server gave no reason."""
    return ENDINGS.get(word := finish_reason.lower(), word) or None if isinstance(finish_reason, str) else finish_reason
