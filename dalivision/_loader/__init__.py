"""The DataLoader: fetching samples, transforming them a batch ahead, and resuming."""
