"""The process and the operating system. Apart from generated code, only this package knows Linux."""
