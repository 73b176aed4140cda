"""The exercises. Each folder holds one: its exercise.toml and its exercise.py."""
