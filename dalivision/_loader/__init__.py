"""The DataLoader: fetches samples, transforms them a batch ahead, and resumes from a saved state."""
