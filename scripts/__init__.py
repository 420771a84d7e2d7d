"""rightnet's tools: whatever training itself does not need."""
