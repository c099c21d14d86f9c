"""What a scanner counts: lines, efficiency, attenuation, randoms and scatter."""
