"""Records of traced frames, which let a later process start without Dynamo's trace."""
