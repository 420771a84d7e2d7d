"""scripts/sync.py: writes the scripts' second halves, and keeps their lessons in step."""
