"""The models, one file each, and their registry and presets."""
