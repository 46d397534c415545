"""What our algorithms share, and the loop that runs one."""
