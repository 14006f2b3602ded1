"""What ranks, the collector and operators share: messages, keys and finding each other."""
