"""Putting a trained model to work: prediction, pictures and export."""
