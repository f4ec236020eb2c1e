"""The engine that samples from an OpenAI-style server."""
