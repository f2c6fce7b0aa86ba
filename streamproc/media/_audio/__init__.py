"""Reading sound from files, pipes and URLs."""
