"""The comparison behind `make bench`: Halimede against its peers and its own other modes, in alternating runs."""
