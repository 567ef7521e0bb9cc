"""What the simulator raises."""


class Fault(Exception):
    """A kernel did something that would crash on a GPU, or whose result there would be a matter of luck."""
