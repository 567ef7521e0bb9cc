"""The timing method, the cases, the peers and the reports. The commands and bench/ both use them."""
