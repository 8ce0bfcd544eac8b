"""Accuracy and WUPS."""
