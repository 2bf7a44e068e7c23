"""What runs on the device in a healthy step, and how a failing step's arrays get to the host."""
