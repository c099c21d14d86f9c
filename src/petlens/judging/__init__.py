"""The events as the judge of every other input: poses, the attenuation map, labels and the orientation."""
