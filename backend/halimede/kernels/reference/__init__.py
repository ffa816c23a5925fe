"""The kernels in plain torch. They run on any device, and they are the oracle for the other back ends."""
