"""What the commands show: tables, progress and pictures."""
