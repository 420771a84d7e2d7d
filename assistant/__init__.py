"""What a script gains when rightnet is installed: checks, workers, scores, video and advice on faults."""
