"""Starts and ends Ray, and implements the controller's pool on it."""
