"""The processes beside the ranks on a node: the launcher and the sentinel."""
