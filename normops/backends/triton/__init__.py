"""The Triton back end: kernels, the rules that tile them, and their launch."""
