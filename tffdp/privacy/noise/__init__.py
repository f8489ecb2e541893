"""The kinds of noise. base.py says what one is, and draws.py makes the random numbers."""
