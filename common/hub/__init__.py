"""Shared models: writing one with its card, and fetching one from the Hugging Face Hub."""
