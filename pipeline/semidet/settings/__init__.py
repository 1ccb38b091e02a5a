"""Users' parameters, and the recipes that presets turn them into. No torch."""
