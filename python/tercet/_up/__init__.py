"""`tercet sandbox up`: a member of a fleet on each node of a Ray cluster. Not public."""
