"""Paddle, in dynamic mode."""
