"""Answers from an OpenAI-style server. It runs in the host process, with no worker and no local model."""
