"""The engine for speech models: continuous batching over windows of audio."""
