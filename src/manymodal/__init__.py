"""An OpenAI-compatible server for text and vision models. Its public surface is the command line and HTTP."""
