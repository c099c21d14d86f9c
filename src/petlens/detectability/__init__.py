"""Fisher information, and the contrast it lets an ideal reader find."""
