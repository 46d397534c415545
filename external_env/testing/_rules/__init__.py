"""The rules. Each module's ``check`` yields findings, and a report keeps each rule's worst."""
