"""Faster equals of the scripts' code. Every script is correct without them. equals.py lists them all."""
