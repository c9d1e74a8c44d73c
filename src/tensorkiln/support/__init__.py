"""The process and the operating system. No other package knows Linux, but for the code that we generate."""
