"""Settings of the whole process, and how they are put back."""
