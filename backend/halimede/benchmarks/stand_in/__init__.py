"""Scripts that run in another Halimede's Python, such as the first release's. They use only names that it has too."""
