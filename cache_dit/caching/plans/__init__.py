"""Plans: what calibration learns of a model, and the files that keep it."""
