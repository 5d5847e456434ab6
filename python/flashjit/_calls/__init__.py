"""The public calls: from their arguments to a request for a plan, and a launch."""
