"""The engine that hands finished prompts to vLLM."""
