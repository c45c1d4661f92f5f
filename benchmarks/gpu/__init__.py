"""The `cuda` back end against the card's memory speed and against transformers. `docs/performance.md` says how."""
