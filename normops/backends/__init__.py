"""The back ends. Each turns the description of a call into a plan."""
